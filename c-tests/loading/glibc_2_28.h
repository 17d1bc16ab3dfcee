/* Included first, this lets the topics compile for glibc 2.28. Ferrule defines the two functions there. */
#define mallinfo2 mallinfo
#define CLOSE_RANGE_CLOEXEC 4

int close_range(unsigned first, unsigned last, int flags);
void closefrom(int first);
