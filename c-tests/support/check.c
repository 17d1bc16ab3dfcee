/* Reporting a failed check, and the clock. */
#include "check.h"

#include <inttypes.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

static _Thread_local char latest_note[256];

void note(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(latest_note, sizeof(latest_note), format, arguments);
	va_end(arguments);
}

void fail(const char *file, int line, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	fprintf(stderr, "%s:%d: ", file, line);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fputc('\n', stderr);
	if (latest_note[0])
		fprintf(stderr, "\tduring: %s\n", latest_note);
	exit(EXIT_FAILURE);
}

void check_equal(const char *file, int line, const char *actual_text, int64_t actual,
		 const char *expected_text, int64_t expected)
{
	if (actual != expected)
		fail(file, line, "%s is %" PRId64 " (%#" PRIx64 "), not %s (%" PRId64 ")",
		     actual_text, actual, (uint64_t)actual, expected_text, expected);
}

void *check_pointer(const char *file, int line, const char *text, void *pointer)
{
	if (!pointer)
		fail(file, line, "%s: %s", text, strerror(errno));
	return pointer;
}

int64_t now_us(void)
{
	struct timespec now;
	CHECK_OK(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
}

int64_t now_ms(void)
{
	return now_us() / 1000;
}

int64_t thread_cpu_us(void)
{
	struct timespec used;
	CHECK_OK(clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used));
	return used.tv_sec * INT64_C(1000000) + used.tv_nsec / 1000;
}

long thread_sleeps(void)
{
	struct rusage usage;
	CHECK_OK(getrusage(RUSAGE_THREAD, &usage));
	return usage.ru_nvcsw;
}

void sleep_ms(int ms)
{
	CHECK_OK(poll(NULL, 0, ms));
}

bool is_readable(int fd, int ms)
{
	int ready = poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, ms);
	CHECK(ready >= 0);
	return ready;
}
