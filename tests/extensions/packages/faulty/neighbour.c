int neighbour(void) { return 42; }
