faulty/libattention.so: attention.cu
	test "$(GPU_ARCH)" != "$$(cat $(FAIL_FOR) </dev/null)" -o -z "$(FAIL_FOR)"
	nvcc -arch sm_86 $(if $(GPU_ARCH),-DGPU_ARCH=$(GPU_ARCH)) -shared -Xcompiler -fPIC -o $@ $<
	$(CC) -shared -fPIC -o libneighbour.so neighbour.c
