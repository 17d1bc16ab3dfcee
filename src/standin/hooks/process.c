/* The library's arrival in a process, and the process's end. */
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

/* The linker gathers every hook's entry between these. */
extern struct next __start_ferrule_next[] __attribute__((visibility("hidden")));
extern struct next __stop_ferrule_next[] __attribute__((visibility("hidden")));

void *find_next(struct next *next)
{
	int saved_errno = errno;
	void *function = dlsym(RTLD_NEXT, next->name);

	if (!function)
		dlerror(); /* The program must not find our error there. */
	atomic_store_explicit(&next->function, function, memory_order_relaxed);
	errno = saved_errno;
	return function;
}

__attribute__((constructor)) static void arrive(void)
{
	/* A hook may first run in a signal handler, where dlsym is not safe. */
	for (struct next *next = __start_ferrule_next; next < __stop_ferrule_next; next++)
		next_function(next);
	identify_allocator();
	DO_IN_RUST(standin_watch_descriptors(is_open(STDERR_FILENO)));

	/* Loaded as a plain provider, this is the only chance: no hook will ever run. */
	IN_RUST(standin_register());
}

/* These two skip the exit handlers, yet a peer may still be waiting for an acknowledgement. */

HOOK(void, _exit, int status)
{
	IN_RUST(standin_exit());
	if (NEXT(_exit))
		NEXT(_exit)(status);
	syscall(SYS_exit_group, status);
}

HOOK(void, _Exit, int status)
{
	hook__exit(status);
}
