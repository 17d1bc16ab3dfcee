/* Finding the definitions that the hooks hide. */
#include <dlfcn.h>
#include <string.h>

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

	if (!function)
		function = find_replacement(next->name);
	atomic_store_explicit(&next->function, function, memory_order_relaxed);
	errno = saved_errno;
	return function;
}

void find_each_next(void)
{
	for (struct next *next = __start_ferrule_next; next < __stop_ferrule_next; next++)
		next_function(next);
}
