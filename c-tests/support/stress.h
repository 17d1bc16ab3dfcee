/* What the survival topics share: checked traffic, seeds, threads, and what the process holds. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "child.h"
#include "job.h"
#include "work.h"

extern const enum ibv_qp_type RELIABLE_TYPES[2];

/* The value of SEED, or else a new one. It is printed, so that a failure can be repeated. */
unsigned int choose_seed(void);

/* A pair with room for exchange(), and with enough retries for a slow machine. */
struct pair pair_for_exchange(enum ibv_qp_type type);
/* Posts sends, writes, reads and atomics of many lengths all at once, and checks that each
 * happens exactly once. */
void exchange(struct pair pair, unsigned int seed);

/* An endpoint that is unique by `rank`, and that an RU peer of any job can reach. */
struct endpoint *ranked_endpoint(enum ibv_qp_type type, int rank);
/* Its options, for a case to change. */
struct options ranked_options(enum ibv_qp_type type, int rank);
/* Writes a pattern to the peer's buffer and reads it back. */
void round_trip(struct endpoint *from, size_t length, uint32_t seed);

/* A thread that calls `step` again and again. */
struct repeater {
	pthread_t thread;
	void (*step)(void *argument);
	void *argument;
	atomic_bool stop;
	atomic_long steps;
};

struct repeater *repeat(void (*step)(void *argument), void *argument);
/* Returns once it has begun and ended another step. */
void await_step(struct repeater *repeater);
void stop_repeating(struct repeater *repeater);
/* A step for a `struct pair *` from pair_for_exchange(). */
void exchange_step(void *pair);

/* Confines this thread, and the threads and processes that it starts, to its present core. */
void stay_on_one_core(void);

/* On the udp link a device keeps a socket for each UET source port, up to this many. */
enum { ENTROPY_SOCKETS = 32 };

int open_descriptors(void);
int thread_count(void);
/* The shared-memory rings that are mapped. */
int ring_count(void);
/* Those of them that have this pattern in them. */
int rings_holding(uint32_t seed, size_t length);
/* Bytes that malloc has handed out, on any thread. */
int64_t heap_bytes(void);
/* A number from /proc/self/status, such as that after "VmRSS:". */
int64_t own_status(const char *name);

/* For what the progress thread brings about in its own time. */
#define CHECK_SOON(actual, expected)                                            \
	do {                                                                    \
		for (int64_t start = now_ms();                                  \
		     (actual) != (expected) && now_ms() - start < PATIENCE_MS;) \
			sleep_ms(1);                                            \
		CHECK_EQ(actual, expected);                                     \
	} while (0)
