#include "early_handlers.h"

#include <stdlib.h>

void (*library_at_exit)(void);

__attribute__((destructor)) static void call(void)
{
	if (library_at_exit)
		library_at_exit();
}

static void call_with_status(int status, void *unused)
{
	(void)status, (void)unused;
	call();
}

__attribute__((constructor)) static void register_handlers(void)
{
	if (on_exit(call_with_status, NULL) || atexit(call))
		abort();
}
