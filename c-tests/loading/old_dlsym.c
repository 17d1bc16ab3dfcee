/* Preloaded after Ferrule, this gives a function's oldest version, as glibc did before 2.36. */
#include <dlfcn.h>

#ifdef __x86_64__
#define OLDEST "GLIBC_2.2.5"
#else
#define OLDEST "GLIBC_2.17"
#endif

void *dlsym(void *library, const char *name)
{
	void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", OLDEST);
	/* In no tail call, so that RTLD_NEXT starts after this library. */
	void *volatile found = dlvsym(library, name, OLDEST);

	if (!found)
		found = real(library, name);
	return found;
}
