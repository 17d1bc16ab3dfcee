/*
 * Living in a program that is built with a sanitizer.
 *
 * Its runtime sees our calls of libc, but neither our locks nor our raw system calls. So
 * ThreadSanitizer would take our copies and our heap for races, and LeakSanitizer would report what
 * a forked child must leave alone. Like a NIC's work, ours is therefore hidden from those two.
 * AddressSanitizer still checks our copies.
 */
#include "hook.h"

/* Null without that runtime. */
__attribute__((weak)) void AnnotateIgnoreReadsBegin(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreReadsEnd(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesBegin(const char *file, int line);
__attribute__((weak)) void AnnotateIgnoreWritesEnd(const char *file, int line);
__attribute__((weak)) void __tsan_release(const void *address);
__attribute__((weak)) void __tsan_acquire(const void *address);
__attribute__((weak)) void __lsan_disable(void);
__attribute__((weak)) void __lsan_enable(void);

__attribute__((constructor)) static void find_thread_sanitizer(void)
{
	if (__tsan_release && __tsan_acquire)
		standin_watch_threads(__tsan_release, __tsan_acquire);
}

static void begin_hiding(void)
{
	if (AnnotateIgnoreReadsBegin) {
		AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
		AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
	}
	if (__lsan_disable)
		__lsan_disable();
}

static void end_hiding(__attribute__((unused)) char *scope)
{
	if (__lsan_enable)
		__lsan_enable();
	if (AnnotateIgnoreReadsEnd) {
		AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
		AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
	}
}

static void begin_allocating(void)
{
	standin_begin_allocating();
	begin_hiding();
}

static void end_allocating(char *scope)
{
	end_hiding(scope);
	standin_end_allocating();
}

/* The loader makes the choice, so without a sanitizer a call goes straight to the real function. */
#define WRAP_IN(step, type, name, parameters, arguments)                                           \
	WRAP(type, name, parameters) __attribute__((ifunc("choose_" #name)));                      \
	static type hidden_##name parameters                                                       \
	{                                                                                          \
		__attribute__((cleanup(end_##step), unused)) char scope;                           \
		begin_##step();                                                                    \
		return __real_##name arguments;                                                    \
	}                                                                                          \
	__attribute__((used)) static __typeof__(&hidden_##name) choose_##name(void)                \
	{                                                                                          \
		return AnnotateIgnoreReadsBegin || __lsan_disable ? hidden_##name : __real_##name; \
	}

#define WRAP_HIDDEN(...) WRAP_IN(hiding, __VA_ARGS__)
#define WRAP_HEAP(...) WRAP_IN(allocating, __VA_ARGS__)

WRAP_HEAP(void *, malloc, (size_t size), (size))
WRAP_HEAP(void *, calloc, (size_t count, size_t size), (count, size))
WRAP_HEAP(void *, realloc, (void *block, size_t size), (block, size))
WRAP_HEAP(int, posix_memalign, (void **out, size_t align, size_t size), (out, align, size))
WRAP_HEAP(void, free, (void *block), (block))

WRAP_HIDDEN(void *, memcpy, (void *to, const void *from, size_t size), (to, from, size))
WRAP_HIDDEN(void *, memmove, (void *to, const void *from, size_t size), (to, from, size))
WRAP_HIDDEN(void *, memset, (void *to, int byte, size_t size), (to, byte, size))
WRAP_HIDDEN(int, memcmp, (const void *a, const void *b, size_t size), (a, b, size))
WRAP_HIDDEN(int, bcmp, (const void *a, const void *b, size_t size), (a, b, size))
WRAP_HIDDEN(size_t, strlen, (const char *text), (text))

/*
 * A shared runtime finds these unless the program has its own. `ferrule run` puts the same in the
 * environment, which a test script may replace. See `SANITIZER_OPTIONS` there for the reasons.
 */

__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

__attribute__((visibility("default"))) const char *__tsan_default_options(void)
{
	return "die_after_fork=0";
}
