/* The calls in which glibc's allocator gives up pages. See src/memory/heap.rs. */
#include <dlfcn.h>
#include <gnu/lib-names.h>

#include "hook.h"

/* Zero until something is registered. */
extern _Atomic uint64_t standin_registry_version __attribute__((visibility("hidden")));

/* The last answer of standin_is_unwatched. The other models of TLS would call malloc. */
static __thread struct Unwatched unwatched __attribute__((tls_model("initial-exec")));

/* Set before the program can register anything. */
static bool allocator_is_glibc;

/*
 * The fingerprints of single blocks that got such an answer. Among many regions the next block is
 * seldom in the last one's range, but glibc hands the same blocks out again and again.
 */
enum { SEEN_BITS = 12 };
static _Atomic uint64_t seen[1 << SEEN_BITS];

/* Only glibc's blocks have their size before them. The lowest bit is about their neighbour. */
static inline size_t size_word(void *block)
{
	return ((size_t *)block)[-1] | 1;
}

static inline _Atomic uint64_t *place_of(void *block)
{
	return &seen[(uintptr_t)block * 0x9e3779b97f4a7c15 >> (64 - SEEN_BITS)];
}

static inline uint64_t fingerprint(void *block, uint64_t version)
{
	return (uintptr_t)block + size_word(block) * 0xbf58476d1ce4e5b9 +
	       version * 0x94d049bb133111eb;
}

static inline bool is_known_unwatched(void *block)
{
	uint64_t version = atomic_load_explicit(&standin_registry_version, memory_order_relaxed);

	if (version == 0 || !block || !allocator_is_glibc)
		return true;
	if (atomic_load_explicit(place_of(block), memory_order_relaxed) ==
	    fingerprint(block, version))
		return true;
	return version == unwatched.version && (uintptr_t)block >= unwatched.start &&
	       (uintptr_t)block + size_word(block) <= unwatched.end;
}

static __attribute__((noinline)) bool is_unwatched(void *block)
{
	if (!standin_is_unwatched(block, &unwatched))
		return false;
	atomic_store_explicit(place_of(block), fingerprint(block, unwatched.version),
			      memory_order_relaxed);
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
	if (!NEXT(free) || is_known_unwatched(block) || is_unwatched(block)) {
		CALL_NEXT(free, (void)0, block);
		return;
	}

	/* It has no cancellation point, so it is spared the cost of IN_RUST. */
	int saved_errno = errno;

	standin_free(block, NEXT(free));
	errno = saved_errno;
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
