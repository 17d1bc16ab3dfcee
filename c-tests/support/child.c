#include "child.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct child child_start(void (*body)(int channel, int argument), int argument)
{
	int ends[2];
	CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
	pid_t pid = fork();
	CHECK(pid >= 0);
	if (pid == 0) {
		CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
		CHECK_OK(close(ends[0]));
		body(ends[1], argument);
		exit(EXIT_SUCCESS);
	}
	CHECK_OK(close(ends[1]));
	return (struct child){ pid, ends[0] };
}

static int reap(struct child child)
{
	int status;
	CHECK_EQ(waitpid(child.pid, &status, 0), child.pid);
	CHECK_OK(close(child.channel));
	return status;
}

void child_join(struct child child)
{
	CHECK_OK(reap(child));
}

void child_kill(struct child child)
{
	CHECK_OK(kill(child.pid, SIGKILL));
	child_join_killed(child);
}

void child_join_killed(struct child child)
{
	int status = reap(child);
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

void child_stop(struct child child)
{
	int status;
	CHECK_OK(kill(child.pid, SIGSTOP));
	CHECK_EQ(waitpid(child.pid, &status, WUNTRACED), child.pid);
	CHECK(WIFSTOPPED(status));
}

void child_continue(struct child child)
{
	CHECK_OK(kill(child.pid, SIGCONT));
}

void *shared_new(size_t length)
{
	void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
			    0);
	CHECK(memory != MAP_FAILED);
	return memory;
}

void become_nobody(void)
{
	enum { NOBODY = 65534 };
	CHECK_OK(setgid(NOBODY) || setuid(NOBODY));
	/* The change has cleared it. */
	CHECK_OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

void tell(int channel, const void *data, size_t length)
{
	CHECK_EQ(send(channel, data, length, MSG_NOSIGNAL), length);
}

void hear(int channel, void *data, size_t length)
{
	CHECK_EQ(recv(channel, data, length, MSG_TRUNC), length);
}

void tell_done(int channel)
{
	char done = 1;
	TELL(channel, done);
}

void hear_done(int channel)
{
	char done;
	HEAR(channel, done);
}

struct fd_message {
	struct msghdr header;
	struct iovec vector;
	char byte;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct msghdr *fd_message_init(struct fd_message *message)
{
	*message = (struct fd_message){
		.header = { .msg_iov = &message->vector,
			    .msg_iovlen = 1,
			    .msg_control = message->control,
			    .msg_controllen = sizeof(message->control) },
		.vector = { &message->byte, 1 },
	};
	return &message->header;
}

void tell_fd(int channel, int fd)
{
	struct fd_message message;
	struct msghdr *header = fd_message_init(&message);
	struct cmsghdr *control = CMSG_FIRSTHDR(header);
	control->cmsg_len = CMSG_LEN(sizeof(fd));
	control->cmsg_level = SOL_SOCKET;
	control->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(control), &fd, sizeof(fd));
	CHECK_EQ(sendmsg(channel, header, MSG_NOSIGNAL), 1);
}

int hear_fd(int channel)
{
	struct fd_message message;
	struct msghdr *header = fd_message_init(&message);
	CHECK_EQ(recvmsg(channel, header, 0), 1);
	struct cmsghdr *control = CMSG_FIRSTHDR(header);
	CHECK(control && control->cmsg_type == SCM_RIGHTS);
	int fd;
	memcpy(&fd, CMSG_DATA(control), sizeof(fd));
	return fd;
}
