/* Declaring test cases and asserting in them. Each case runs in a process of its own, so a failed
 * check simply exits, and a case need not free what it made. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Loops with `item` pointing at each element of an array. */
#define FOR_EACH(item, array) \
	for (__typeof__(&(array)[0]) item = (array); item < (array) + COUNT(array); item++)

/* Defines the case TOPIC.name, where TOPIC is the name of the source file. */
#define TEST(name)                                                     \
	static void name(void);                                        \
	__attribute__((constructor)) static void register_##name(void) \
	{                                                              \
		register_case(__FILE__, #name, name);                  \
	}                                                              \
	static void name(void)

#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))

#define CHECK_EQ(actual, expected) \
	check_equal(__FILE__, __LINE__, #actual, (int64_t)(actual), #expected, (int64_t)(expected))

/* For calls that return 0 or an error. */
#define CHECK_OK(call) CHECK_EQ(call, 0)

/* For calls that return a pointer, or NULL and errno. MUST gives the pointer. */
#define MUST(call) ((__typeof__(call))check_pointer(__FILE__, __LINE__, #call, (void *)(call)))
#define CHECK_REFUSED(call, error)      \
	do {                            \
		errno = 0;              \
		CHECK((call) == NULL);  \
		CHECK_EQ(errno, error); \
	} while (0)

/* Says which round of a loop is running. A failure prints the latest note. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* How long to wait for what must happen, and how long to watch for what must not. */
enum { PATIENCE_MS = 20000, QUIET_MS = 30 };

int64_t now_us(void);
int64_t now_ms(void);
void sleep_ms(int ms);
/* The CPU time of this thread. Unlike the time of day, it stands still while others have the core.
 */
int64_t thread_cpu_us(void);
/* How often this thread has blocked. */
long thread_sleeps(void);

/* Whether `fd` becomes readable within `ms`. */
bool is_readable(int fd, int ms);

void register_case(const char *file, const char *name, void (*run)(void));
__attribute__((format(printf, 3, 4))) _Noreturn void fail(const char *file, int line,
							  const char *format, ...);
void check_equal(const char *file, int line, const char *actual_text, int64_t actual,
		 const char *expected_text, int64_t expected);
void *check_pointer(const char *file, int line, const char *text, void *pointer);
