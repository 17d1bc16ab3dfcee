/* The calls that take a descriptor away, which may be one of ours. */
#include <fcntl.h>
#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "hook.h"

/* Newer than some headers. */
enum { RANGE_UNSHARE = 2 };

static void give_up(unsigned first, unsigned last)
{
	DO_IN_RUST(standin_give_up_descriptors(first, last));
}

bool is_open(int fd)
{
	int saved_errno = errno;
	bool found = syscall(SYS_fcntl, fd, F_GETFD) >= 0;

	errno = saved_errno;
	return found;
}

HOOK(int, close, int fd)
{
	uint32_t channel = begin_closing_channel(fd);

	give_up(fd, fd);

	int result = CALL_NEXT(close, -1, fd);

	end_closing_channel(fd, channel);
	return result;
}

HOOK(int, close_range, unsigned first, unsigned last, int flags)
{
	/* With any other flag it closes nothing. */
	if (NEXT(close_range) && !(flags & ~RANGE_UNSHARE))
		give_up(first, last);
	return CALL_NEXT(close_range, -1, first, last, flags);
}

HOOK(void, closefrom, int first)
{
	give_up(first < 0 ? 0 : first, UINT_MAX);
	CALL_NEXT(closefrom, (void)0, first);
}

/* Returns whether our new descriptors wait for end_replacing. */
static bool begin_replacing(int from, int to)
{
	if (from == to || !is_open(from))
		return false;
	give_up(to, to);
	return to <= STDERR_FILENO && IN_RUST(standin_begin_replacing_stream());
}

static int end_replacing(bool holds_off, int result)
{
	if (holds_off)
		DO_IN_RUST(standin_end_replacing_stream());
	if (result == STDERR_FILENO)
		DO_IN_RUST(standin_stderr_replaced());
	return result;
}

HOOK(int, dup2, int from, int to)
{
	bool holds_off = begin_replacing(from, to);

	return end_replacing(holds_off, note_copy(from, CALL_NEXT(dup2, -1, from, to)));
}

HOOK(int, dup3, int from, int to, int flags)
{
	bool holds_off = !(flags & ~O_CLOEXEC) && begin_replacing(from, to);

	return end_replacing(holds_off, note_copy(from, CALL_NEXT(dup3, -1, from, to, flags)));
}
