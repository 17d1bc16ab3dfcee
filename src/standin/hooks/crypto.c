/*
 * What the cryptographic library must not reach of the process around it. This file is linked into
 * the command as well.
 */
#include <stdio.h>
#include <string.h>

#include "hook.h"

/*
 * Variables such as OPENSSL_ia32cap are meant for the program's OpenSSL. Our copy would read them
 * as it is loaded, and abort if one names a feature that the CPU lacks.
 */
WRAP(char *, getenv, (const char *name))
{
	return strncmp(name, "OPENSSL_", strlen("OPENSSL_")) ? __real_getenv(name) : NULL;
}

/* A cancellation point, with which it would print only about those variables. */
WRAP(int, fprintf, (FILE *stream, const char *format, ...))
{
	(void)stream, (void)format;
	return 0;
}

/* The same, where the compiler has _FORTIFY_SOURCE on. */
WRAP(int, __fprintf_chk, (FILE *stream, int level, const char *format, ...))
{
	(void)stream, (void)level, (void)format;
	return 0;
}

/*
 * Left undefined. It would free with this wherever jemalloc is loaded, even if `malloc` is another
 * allocator's.
 */
WRAP(void, sdallocx, (void *block, size_t size, int flags));
