/* The library's arrival in a process, and the process's end. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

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
	find_each_next();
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
