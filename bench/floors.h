/* What floors.c and bare.c share: the other processes, and a table of things to measure. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/udp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define UNUSED __attribute__((unused))

enum { PAYLOAD = 4096, PACKET = PAYLOAD + 16, BURST = 15, WINDOW = 8, MAX_SAMPLES = 20000 };
enum { RAW_PROTO = 253, BIG = 1 << 20, MAX_PEERS = 16 };

static struct {
	_Alignas(128) atomic_long ping;
	_Alignas(128) atomic_long pong;
} *shared;
static char buffer[BIG], sink[BIG];
static double samples[MAX_SAMPLES];
static pid_t peers[MAX_PEERS], peer;
static int peer_count;

static double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

static int by_value(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;
	return (x > y) - (x < y);
}

static double median_half_trip_us(int count)
{
	qsort(samples, count, sizeof *samples, by_value);
	return samples[count / 2] / 2 * 1e6;
}

static void pin(int cpu)
{
	cpu_set_t set;
	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	sched_setaffinity(0, sizeof set, &set);
}

/* Forks a process that lasts as long as the measurement; true in that. */
static int in_new_process(void)
{
	peer = peers[peer_count++] = fork();
	if (peer < 0) {
		perror("fork");
		exit(1);
	}
	if (!peer)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return !peer;
}

/* Forks the other side onto CPU 1; true in the child. */
static int in_peer(void)
{
	pin(in_new_process());
	return !peer;
}

struct floor {
	const char *name, *unit;
	double (*measure)(int);
	int variant;
};

/* Measures those that the arguments name, or all. The table ends with an empty entry. */
static void measure_floors(const struct floor *floor, int argc, char **argv)
{
	cpu_set_t cpus;
	sched_getaffinity(0, sizeof cpus, &cpus);
	shared = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (; floor->name; floor++) {
		int wanted = argc == 1;
		for (int a = 1; a < argc; a++)
			wanted |= !strcmp(argv[a], floor->name);
		if (!wanted)
			continue;
		alarm(30);
		memset(shared, 0, sizeof *shared);
		sched_setaffinity(0, sizeof cpus, &cpus);
		double value = floor->measure(floor->variant);
		for (; peer_count; peer_count--)
			kill(peers[peer_count - 1], SIGKILL), waitpid(peers[peer_count - 1], NULL, 0);
		printf("%s %.3f %s\n", floor->name, value, floor->unit);
		fflush(stdout);
	}
}
