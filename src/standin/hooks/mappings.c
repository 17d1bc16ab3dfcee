/* The calls that unmap, replace, drop or protect pages, which may be registered. */
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "hook.h"

/* Newer than some headers. */
enum { ADVICE_DONTNEED_LOCKED = 24, ADVICE_GUARD_INSTALL = 102 };

/* The device keeps off the pages from here to the function that says what became of them. */
static struct Change stop_copies(const void *start, size_t length)
{
	return IN_RUST(standin_change_pages(start, length, true));
}

static void unmapped(struct Change change, const char *call, size_t kept)
{
	DO_IN_RUST(standin_pages_unmapped(change, call, kept));
}

static void unmapped_if(bool has_acted, struct Change change, const char *call)
{
	if (has_acted)
		unmapped(change, call, 0);
	else
		DO_IN_RUST(standin_pages_unchanged(change));
}

/* For a call that replaces the pages. One that fails may have unmapped them all the same. */
static void replaced(struct Change change, const char *call, bool has_succeeded)
{
	if (has_succeeded)
		unmapped(change, call, 0);
	else
		DO_IN_RUST(standin_pages_unknown(change, call, false));
}

HOOK(int, munmap, void *start, size_t length)
{
	struct Change change = stop_copies(start, length);
	int result = CALL_NEXT(munmap, -1, start, length);

	unmapped_if(result == 0, change, "munmap");
	return result;
}

#define MMAP_HOOK(name)                                                                            \
	HOOK(void *, name, void *start, size_t length, int rights, int flags, int fd, off_t at)    \
	{                                                                                          \
		struct Change change = stop_copies(start, flags & MAP_FIXED ? length : 0);         \
		void *result = CALL_NEXT(name, MAP_FAILED, start, length, rights, flags, fd, at);  \
                                                                                                   \
		/* A region that is still there has lost its pages where no hook saw it. */        \
		if (result != MAP_FAILED && !(flags & MAP_FIXED))                                  \
			change = stop_copies(result, length);                                      \
		replaced(change, "mmap", result != MAP_FAILED);                                    \
		return result;                                                                     \
	}

MMAP_HOOK(mmap)
MMAP_HOOK(mmap64)

HOOK(void *, mremap, void *start, size_t length, size_t new_length, int flags, ...)
{
	va_list rest;

	va_start(rest, flags);
	void *target = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
	va_end(rest);

	struct Change from = stop_copies(start, length);
	struct Change to = stop_copies(target, flags & MREMAP_FIXED ? new_length : 0);
	void *result = CALL_NEXT(mremap, MAP_FAILED, start, length, new_length, flags, target);

	if (result == start)
		unmapped(from, "mremap", new_length);
	else
		replaced(from, "mremap", result != MAP_FAILED);
	replaced(to, "mremap", result != MAP_FAILED);
	return result;
}

HOOK(int, remap_file_pages, void *start, size_t length, int rights, size_t page, int flags)
{
	struct Change change = stop_copies(start, length);
	int result = CALL_NEXT(remap_file_pages, -1, start, length, rights, page, flags);

	replaced(change, "remap_file_pages", result == 0);
	return result;
}

HOOK(int, madvise, void *start, size_t length, int advice)
{
	bool drops_private = advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED ||
			     advice == MADV_FREE;
	bool drops_all = advice == MADV_REMOVE || advice == ADVICE_GUARD_INSTALL;
	struct Change change = stop_copies(start, drops_private || drops_all ? length : 0);
	int result = CALL_NEXT(madvise, -1, start, length, advice);
	/* It reports a hole after it has acted on the pages around it. */
	bool has_acted = result == 0 || errno == ENOMEM;

	if (has_acted && drops_private)
		DO_IN_RUST(standin_pages_dropped(change, "madvise"));
	else
		unmapped_if(has_acted, change, "madvise");
	return result;
}

/* To grant every right harms no copy, and a handler of SIGSEGV may be doing it under one. */
static struct Change begin_protecting(void *start, size_t length, int rights)
{
	return IN_RUST(standin_change_pages(start, length, !(rights & PROT_WRITE)));
}

static int end_protecting(struct Change change, const char *call, int rights, int result)
{
	if (result == 0)
		DO_IN_RUST(standin_pages_protected(change, call, rights));
	else
		DO_IN_RUST(standin_pages_unknown(change, call, true));
	return result;
}

HOOK(int, mprotect, void *start, size_t length, int rights)
{
	struct Change change = begin_protecting(start, length, rights);

	return end_protecting(change, "mprotect", rights,
			      CALL_NEXT(mprotect, -1, start, length, rights));
}

HOOK(int, pkey_mprotect, void *start, size_t length, int rights, int key)
{
	/* Each thread has its own rights to a key, and ours has none. */
	int ours = key > 0 ? PROT_NONE : rights;
	struct Change change = begin_protecting(start, length, ours);

	return end_protecting(change, "pkey_mprotect", ours,
			      CALL_NEXT(pkey_mprotect, -1, start, length, rights, key));
}

HOOK(void *, shmat, int id, const void *start, int flags)
{
	struct shmid_ds segment;
	bool replaces = (flags & SHM_REMAP) && shmctl(id, IPC_STAT, &segment) == 0;
	const char *rounded = (const char *)start - (uintptr_t)start % SHMLBA;
	struct Change change = stop_copies(rounded, replaces ? segment.shm_segsz : 0);
	void *result = CALL_NEXT(shmat, (void *)-1, id, start, flags);

	replaced(change, "shmat", result != (void *)-1);
	return result;
}

HOOK(int, shmdt, const void *start)
{
	struct Change change = stop_copies(start, IN_RUST(standin_attached_length(start)));
	int result = CALL_NEXT(shmdt, -1, start);

	/* Other mappings may lie in the segment's gaps. */
	DO_IN_RUST(standin_pages_unknown(change, "shmdt", false));
	return result;
}

#define TRUNCATE_HOOK(name, type, fd, path)                                                        \
	HOOK(int, name, type file, off_t length)                                                   \
	{                                                                                          \
		struct Unmapping call = IN_RUST(standin_truncate_file(fd, path, length));          \
		int result = CALL_NEXT(name, -1, file, length);                                    \
                                                                                                   \
		DO_IN_RUST(standin_file_truncated(call));                                          \
		return result;                                                                     \
	}

TRUNCATE_HOOK(ftruncate, int, file, "")
TRUNCATE_HOOK(ftruncate64, int, file, "")
TRUNCATE_HOOK(truncate, const char *, AT_FDCWD, file)
TRUNCATE_HOOK(truncate64, const char *, AT_FDCWD, file)

extern char *__curbrk;

/* The change starts at the page that holds the new break, and keeps what lies below that. */
static struct Change begin_lowering_break(char *end)
{
	return stop_copies(end, end < __curbrk ? __curbrk - end : 0);
}

static void end_lowering_break(struct Change change, const char *call)
{
	unmapped(change, call, (uintptr_t)__curbrk - change.start);
}

HOOK(int, brk, void *end)
{
	struct Change change = begin_lowering_break(end);
	int result = CALL_NEXT(brk, -1, end);

	end_lowering_break(change, "brk");
	return result;
}

HOOK(void *, sbrk, intptr_t increment)
{
	struct Change change = begin_lowering_break(__curbrk + increment);
	void *result = CALL_NEXT(sbrk, (void *)-1, increment);

	end_lowering_break(change, "sbrk");
	return result;
}

/* Copies go on, since the library's destructors may wait for them. */
HOOK(int, dlclose, void *library)
{
	struct Change change = IN_RUST(standin_change_pages(NULL, SIZE_MAX, false));
	int result = CALL_NEXT(dlclose, -1, library);

	DO_IN_RUST(standin_pages_unknown(change, "dlclose", false));
	return result;
}
