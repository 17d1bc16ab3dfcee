/* The library's arrival in a process, and the process's end. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

/* The linker gathers every hook's entry between these. */
extern struct next __start_ferrule_next[] __attribute__((visibility("hidden")));
extern struct next __stop_ferrule_next[] __attribute__((visibility("hidden")));

/* The hooked functions of which glibc keeps an older one that does less, with today's version. */
static const struct {
	const char *name, *version;
} revised[] = {
	{ "glob", "GLIBC_2.27" },    { "glob64", "GLIBC_2.27" },  { "nftw", "GLIBC_2.3.3" },
	{ "nftw64", "GLIBC_2.3.3" }, { "realpath", "GLIBC_2.3" },
};

static bool share_library(void *one, void *other)
{
	Dl_info first, second;

	return dladdr(one, &first) && dladdr(other, &second) && first.dli_fbase == second.dli_fbase;
}

/* The program must not find our error in dlerror. */
static void *or_clear_error(void *function)
{
	if (!function)
		dlerror();
	return function;
}

/* Before glibc 2.36, dlsym gives the oldest version. Dlvsym alone would skip other libraries' hooks. */
static void *newest_version(const char *name, void *found)
{
	for (size_t i = 0; i < sizeof(revised) / sizeof(revised[0]); i++) {
		if (strcmp(name, revised[i].name) != 0)
			continue;

		void *newest = or_clear_error(dlvsym(RTLD_NEXT, name, revised[i].version));

		if (newest && newest != found && share_library(newest, found))
			return newest;
	}
	return found;
}

void *find_next(struct next *next)
{
	int saved_errno = errno;
	void *function = newest_version(next->name, or_clear_error(dlsym(RTLD_NEXT, next->name)));

	atomic_store_explicit(&next->function, function, memory_order_relaxed);
	errno = saved_errno;
	return function;
}

static void depart(void)
{
	IN_RUST(standin_exit());
}

/*
 * The device must outlive every exit handler and destructor, and handlers run in the reverse order
 * of their registration. So we register two, and the later to run ends the device. One is the first
 * of all, if we are preloaded. The other follows the destructors, however late we were loaded.
 */
static void depart_if_last(__attribute__((unused)) int status, __attribute__((unused)) void *unused)
{
	static atomic_bool is_last;

	if (atomic_exchange(&is_last, true))
		depart();
}

static void register_first_handler(void);

/* A constructor may call it before ours. One that calls atexit is served with the destructors. */
HOOK(int, on_exit, void (*handler)(int, void *), void *argument)
{
	register_first_handler();
	return CALL_NEXT(on_exit, -1, handler, argument);
}

static void register_first_handler(void)
{
	static atomic_bool is_registered;

	if (!atomic_exchange(&is_registered, true))
		CALL_NEXT(on_exit, -1, depart_if_last, NULL);
}

__attribute__((destructor)) static void register_second_handler(void)
{
	CALL_NEXT(on_exit, -1, depart_if_last, NULL);
}

__attribute__((constructor)) static void arrive(void)
{
	/* A hook may first run in a signal handler, where dlsym is not safe. */
	for (struct next *next = __start_ferrule_next; next < __stop_ferrule_next; next++)
		next_function(next);
	identify_allocator();
	DO_IN_RUST(standin_arrive(is_open(STDERR_FILENO)));
	register_first_handler();
	at_quick_exit(depart);

	/* Loaded as a plain provider, this is the only chance: no hook will ever run. */
	IN_RUST(standin_register());
}

/* These two skip the exit handlers, yet a peer may still be waiting for an acknowledgement. */

HOOK(void, _exit, int status)
{
	depart();
	if (NEXT(_exit))
		NEXT(_exit)(status);
	syscall(SYS_exit_group, status);
}

HOOK(void, _Exit, int status)
{
	hook__exit(status);
}
