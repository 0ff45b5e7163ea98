import ctypes
import os

LIBRARY = os.path.join(os.path.dirname(__file__), "libattention.so")


def main():
    print(ctypes.CDLL(LIBRARY).built_for())
