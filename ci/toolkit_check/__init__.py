"""The code of ci/toolkits."""
