/* A library with a buffer to register. */
char buffer[64 * 1024] = { 1 };
