/* The calls in which glibc's allocator gives up pages. src/memory/heap.rs says how they are watched. */
#include <dlfcn.h>
#include <gnu/lib-names.h>

#include "hook.h"

/* Zero until something is registered. */
extern _Atomic uint64_t standin_registry_version __attribute__((visibility("hidden")));

/* The last answer of standin_is_unwatched. The other models of TLS would call malloc. */
static __thread struct Unwatched unwatched __attribute__((tls_model("initial-exec")));

static inline bool is_known_unwatched(void *block)
{
	uint64_t version = atomic_load_explicit(&standin_registry_version, memory_order_relaxed);

	if (version == 0 || !block)
		return true;
	if (version != unwatched.version || (uintptr_t)block < unwatched.start)
		return false;
	/* Only glibc's blocks have their size before them, and only they get a finite range. */
	return unwatched.end == UINTPTR_MAX ||
	       (uintptr_t)block + ((size_t *)block)[-1] <= unwatched.end;
}

/* Set before the program can register anything. */
static bool allocator_is_glibc;

static __attribute__((noinline)) bool is_unwatched(void *block)
{
	if (allocator_is_glibc)
		return standin_is_unwatched(block, &unwatched);
	unwatched = (struct Unwatched){ standin_registry_version, 0, UINTPTR_MAX };
	return true;
}

static __attribute__((noinline)) void free_slowly(void *block);

HOOK(void, free, void *block)
{
	void (*next)(void *) = atomic_load_explicit(&next_free.function, memory_order_relaxed);

	if (next && is_known_unwatched(block))
		next(block);
	else
		free_slowly(block);
}

static void free_slowly(void *block)
{
	/* Looking the function up may free a block, which is then lost. */
	static atomic_bool is_looking_up;

	if (!next_free.function && atomic_exchange(&is_looking_up, true))
		return;
	if (!NEXT(free) || is_known_unwatched(block) || is_unwatched(block))
		CALL_NEXT(free, (void)0, block);
	else
		DO_IN_RUST(standin_free(block, NEXT(free)));
}

HOOK(void *, realloc, void *block, size_t size)
{
	if (is_known_unwatched(block) || is_unwatched(block))
		return CALL_NEXT(realloc, NULL, block, size);

	void *resized = IN_RUST(standin_realloc(block, size, NEXT(realloc)));

	if (!resized && size != 0)
		errno = ENOMEM;
	return resized;
}

HOOK(int, malloc_trim, size_t padding)
{
	return NEXT(malloc_trim) ? IN_RUST(standin_malloc_trim(padding, NEXT(malloc_trim))) : 0;
}

void identify_allocator(void)
{
	/* Other allocators define __libc_free too, so only the library's own handle tells. */
	void *glibc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);

	allocator_is_glibc = glibc && dlsym(glibc, "free") == NEXT(free);
}
