/*
 * Preloaded into perftest, which spins on gettimeofday for 0.2 s whenever it wants the CPU's frequency:
 * once or twice for each row of results. Nothing else there reads this clock, and neither does Ferrule.
 */
#include <sys/time.h>
#include <time.h>

enum { SPEED = 40 };

int gettimeofday(struct timeval *restrict out, __attribute__((unused)) void *restrict zone)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);

	long microseconds = now.tv_nsec * SPEED / 1000;

	out->tv_sec = now.tv_sec * SPEED + microseconds / 1000000;
	out->tv_usec = microseconds % 1000000;
	return 0;
}
