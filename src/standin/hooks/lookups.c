/*
 * Keeping other libraries' patches off our hooks.
 *
 * The registration caches of UCX, Open MPI and libfabric overwrite libc's munmap and its like, to
 * learn when pages go. They ask dlsym for RTLD_NEXT and, if libc was loaded before them, then for
 * RTLD_DEFAULT. That would be our hook: it would be lost, and they would miss the calls of glibc's
 * allocator. So that second lookup gets what it would get without Ferrule.
 */
#include <dlfcn.h>

#include "hook.h"

#if defined(__x86_64__) || defined(__aarch64__)

typedef void *lookup(void *library, const char *name);

static const char *const patched[] = {
	"mmap", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk",
};

/* The entry of `patched` that this thread's last lookup had with RTLD_NEXT, or NULL. */
static __thread const char *asked_for_next __attribute__((tls_model("initial-exec")));

extern const char __ehdr_start[] __attribute__((visibility("hidden")));

/*
 * Dlsym takes its caller from the return address. So the hook asks choose_lookup which function to
 * use, and jumps there.
 */
#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#define HOOK_CODE                                                                                  \
	"endbr64\n"                                                                                \
	"push %rdi; push %rsi; push %rax; .cfi_adjust_cfa_offset 24\n"                             \
	"call choose_lookup\n"                                                                     \
	"pop %rsi; pop %rsi; pop %rdi; .cfi_adjust_cfa_offset -24\n"                               \
	"jmp *%rax\n"
#else
#define FIRST_VERSION "GLIBC_2.17"
#define HOOK_CODE                                                                                  \
	"hint #34\n" /* bti c */                                                                   \
	"stp x29, x30, [sp, #-32]!; .cfi_adjust_cfa_offset 32; .cfi_rel_offset x30, 8\n"           \
	"stp x0, x1, [sp, #16]\n"                                                                  \
	"bl choose_lookup\n"                                                                       \
	"mov x16, x0\n"                                                                            \
	"ldp x0, x1, [sp, #16]\n"                                                                  \
	"ldp x29, x30, [sp], #32; .cfi_adjust_cfa_offset -32; .cfi_restore x30\n"                  \
	"br x16\n"
#endif

__asm__(".pushsection .text; .p2align 4; .globl dlsym; .type dlsym, %function\n"
	"dlsym: .cfi_startproc\n" HOOK_CODE ".cfi_endproc; .size dlsym, . - dlsym; .popsection\n");

/* Not by NEXT, which needs dlsym itself. */
static lookup *next_dlsym(void)
{
	static lookup *_Atomic next;

	if (!next) {
		lookup *glibc = dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION);

		/* Dlvsym skips other libraries' hooks. */
		next = glibc(RTLD_NEXT, "dlsym");
	}
	return next;
}

static void *look_past_ferrule(void *library, const char *name)
{
	/* Volatile, so that no call is a tail call. */
	void *volatile found = next_dlsym()(library, name);
	Dl_info place;

	if (dladdr(found, &place) && place.dli_fbase == __ehdr_start)
		found = next_dlsym()(RTLD_NEXT, name);
	return found;
}

/* A sanitizer replaces strcmp, and calls dlsym before that works. */
static bool is_same(const char *one, const char *other)
{
	while (*one && *one == *other)
		one++, other++;
	return *one == *other;
}

__attribute__((used)) lookup *choose_lookup(void *library, const char *name)
{
	const char *before = asked_for_next, *entry = NULL;

	for (size_t i = 0; i < sizeof(patched) / sizeof(patched[0]); i++) {
		if (is_same(name, patched[i]))
			entry = patched[i];
	}
	asked_for_next = library == RTLD_NEXT ? entry : NULL;
	return entry && entry == before && library == RTLD_DEFAULT ? look_past_ferrule :
								     next_dlsym();
}

#endif
