/* The uverbs device's ioctl. */
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdarg.h>

#include "hook.h"

HOOK(int, ioctl, int fd, unsigned long request, ...)
{
	va_list arguments;

	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	va_end(arguments);

	/* The kernel ignores the upper half, which a caller's int may have filled with its sign. */
	if ((uint32_t)request == RDMA_VERBS_IOCTL) {
		int error = IN_RUST(standin_ioctl(fd, argument));

		if (error == 0)
			return 0;
		if (error != STANDIN_NOT_OURS) {
			errno = error;
			return -1;
		}
	}
	return CALL_NEXT(ioctl, -1, fd, request, argument);
}
