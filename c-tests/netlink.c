/* NETLINK_RDMA, through libibverbs, iproute2 and a bare socket. These cases need one device. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/child.h"
#include "support/outside.h"
#include "support/sysfs.h"
#include "support/work.h"

enum { DEVICES = 12 };

static struct ibv_device **list_many_devices(void)
{
	char addresses[256] = "127.0.1.0";
	int count;

	for (int i = 1; i < DEVICES; i++)
		sprintf(addresses + strlen(addresses), ",127.0.1.%d", i);
	use_setting("NETDEV", addresses);
	struct ibv_device **devices = MUST(ibv_get_device_list(&count));
	CHECK_EQ(count, DEVICES);

	for (int i = 0; i < DEVICES; i++) {
		char name[32], path[512];
		sprintf(name, "ferrule%d", i);
		CHECK_TEXT(devices[i]->name, name);
		sprintf(path, "/sys/class/infiniband_verbs/%s/ibdev", devices[i]->dev_name);
		CHECK_TEXT(line_of(path), name);
		struct ibv_context *context = MUST(ibv_open_device(devices[i]));
		CHECK_EQ(ibv_get_device_guid(devices[i]), device_attr(context).orig_attr.node_guid);
		CHECK_OK(ibv_close_device(context));
	}
	return devices;
}

TEST(devices_have_indices)
{
	struct ibv_device **devices = list_many_devices();
	for (int i = 0; i < DEVICES; i++)
		CHECK_EQ(ibv_get_device_index(devices[i]), i);
}

/* Refuses the sockets that libnl asks for. Ours are not blocking, and so have another type. */
TEST(sysfs_serves_where_the_socket_is_refused)
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 5),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AF_NETLINK, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, SOCK_NONBLOCK, 1, 0),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &((struct sock_fprog){ COUNT(code), code })));

	struct ibv_device **devices = list_many_devices();
	CHECK_EQ(ibv_get_device_index(devices[0]), -1);
	CHECK(MUST(ibv_get_device_list(NULL))[0] == devices[0]);
}

static struct pair inherited;

static void store_into_both_buffers(int channel, int value)
{
	memset(inherited.a->buffer.data, value, 100);
	memset(inherited.b->buffer.data, value, 100);
	tell_done(channel);
	hear_done(channel);
	for (int i = 0; i < 100; i++)
		CHECK_EQ(inherited.b->buffer.data[i], value);
}

TEST(fork_needs_no_preparation)
{
	CHECK_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
	inherited = pair_of(IBV_QPT_RC);
	struct child child = child_start(store_into_both_buffers, 'c');
	hear_done(child.channel);
	transfer(inherited, IBV_WR_RDMA_WRITE, 100);
	tell_done(child.channel);
	child_join(child);
}

static struct nlmsghdr request(int command, int flags)
{
	return (struct nlmsghdr){ .nlmsg_len = sizeof(struct nlmsghdr),
				  .nlmsg_type = RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command),
				  .nlmsg_flags = NLM_F_REQUEST | flags,
				  .nlmsg_seq = 77 };
}

union answer {
	struct nlmsghdr header;
	char bytes[4096];
};

TEST(the_socket_behaves_as_the_kernels)
{
	int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA);
	struct nlmsghdr dump = request(RDMA_NLDEV_CMD_GET, NLM_F_DUMP | NLM_F_ACK);
	struct sockaddr_nl from = { .nl_pid = 1 }, own;
	union answer answer;

	CHECK(!is_readable(fd, 0));
	CHECK_EQ(write(fd, &dump, sizeof(dump)), sizeof(dump));
	CHECK(is_readable(fd, 0));
	ssize_t length = recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC);
	CHECK_EQ(recvfrom(fd, &answer, sizeof(answer), 0, (struct sockaddr *)&from,
			  &(socklen_t){ sizeof(from) }),
		 length);
	CHECK_OK(getsockname(fd, (struct sockaddr *)&own, &(socklen_t){ sizeof(own) }));
	CHECK(from.nl_pid == 0 && answer.header.nlmsg_pid == own.nl_pid);
	CHECK(answer.header.nlmsg_seq == 77 && answer.header.nlmsg_flags == NLM_F_MULTI);
	CHECK(memmem(&answer, length, "ferrule0", sizeof("ferrule0")));

	CHECK(is_readable(fd, 0));
	CHECK_EQ(read(fd, &answer, sizeof(answer.header)), sizeof(answer.header));
	CHECK_EQ(answer.header.nlmsg_type, NLMSG_DONE);
	CHECK(!is_readable(fd, 0));
	CHECK(recv(fd, &answer, sizeof(answer), 0) < 0 && errno == EAGAIN);

	/* Its number may come to mean another socket, without passing a hook. */
	int ends[2];
	CHECK_OK(syscall(SYS_close, fd));
	CHECK_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
	CHECK_EQ(send(fd, "x", 1, 0), 1);
	CHECK_EQ(recv(ends[1], &answer, sizeof(answer), MSG_DONTWAIT), 1);
}

TEST(a_copy_is_the_same_socket)
{
	int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK, NETLINK_RDMA);
	int copies[] = { dup(fd), dup2(fd, 100), dup3(fd, 101, O_CLOEXEC), fcntl(fd, F_DUPFD, 0),
			 fcntl64(fd, F_DUPFD_CLOEXEC, 0) };
	struct nlmsghdr ask = request(RDMA_NLDEV_CMD_SYS_GET, 0);
	union answer answer;

	FOR_EACH(copy, copies) {
		CHECK_EQ(send(fd, &ask, sizeof(ask), 0), sizeof(ask));
		CHECK_OK(close(fd));
		CHECK_OK(close(socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)));
		fd = *copy;
		CHECK(recv(fd, &answer, sizeof(answer), 0) > 0);
		CHECK_EQ(answer.header.nlmsg_type, ask.nlmsg_type);
	}
}

TEST(bad_requests_get_errors)
{
	static const int refusals[][2] = {
		{ RDMA_NLDEV_CMD_GET, EINVAL },		{ RDMA_NLDEV_CMD_PORT_GET, EINVAL },
		{ RDMA_NLDEV_CMD_RES_QP_GET, EINVAL },	{ RDMA_NLDEV_CMD_SET, EOPNOTSUPP },
		{ RDMA_NLDEV_CMD_DELLINK, EOPNOTSUPP }, { 1000, EOPNOTSUPP },
	};
	int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA);
	union answer answer;

	FOR_EACH(refusal, refusals) {
		struct nlmsghdr header = request((*refusal)[0], 0);
		CHECK_EQ(send(fd, &header, sizeof(header), 0), sizeof(header));
		CHECK(recv(fd, &answer, sizeof(answer), 0) > 0);
		struct nlmsgerr *error = NLMSG_DATA(&answer.header);
		CHECK_EQ(answer.header.nlmsg_type, NLMSG_ERROR);
		CHECK(error->error == -(*refusal)[1] && error->msg.nlmsg_type == header.nlmsg_type);
	}
	/* As in the kernel, what is no message is ignored. */
	struct nlmsghdr too_long = request(RDMA_NLDEV_CMD_GET, NLM_F_DUMP);
	too_long.nlmsg_len = 1000;
	CHECK_EQ(send(fd, &too_long, sizeof(too_long), 0), sizeof(too_long));
	CHECK_EQ(send(fd, &too_long, 3, 0), 3);
	CHECK(!is_readable(fd, 0));
}

/* Checks that exactly one line of `rdma resource`'s has the pattern. */
#define CHECK_LISTED(arguments, pattern, ...)                                                      \
	shell("test $(rdma -d resource " arguments " | grep -c '" pattern "') = 1", __VA_ARGS__)

TEST(objects_are_listed)
{
	enum { MORE_QPS = 3000 };
	struct options options = default_options(IBV_QPT_RC);
	options.use_srq = true;
	struct endpoint *end = endpoint_open(&options);
	int pid = getpid(), pdn = end->pd->handle, number = end->qp->qp_num;
	struct ibv_mr *mr = MUST(ibv_reg_mr(end->pd, malloc(1234), 1234, 0));

	CHECK_LISTED("show mr", "lkey %#x mrlen 1234 pdn %d pid %d ", mr->lkey, pdn, pid);
	CHECK_LISTED("show mr dev ferrule0 mrn %d", "mrlen", mr->handle);
	CHECK_LISTED("show pd", "pdn %d users 4 .*pid %d ", pdn, pid);
	CHECK_OK(ibv_resize_cq(end->send_cq, 5000));
	CHECK_LISTED("show cq", "cqn %d cqe %d users 1 ", end->send_cq->handle, end->send_cq->cqe);
	CHECK_LISTED("show srq", "type BASIC lqpn %d pdn %d ", number, pdn);
	CHECK_LISTED("show qp link ferrule0/1 lqpn %d", "type RC state RESET .*pdn %d ", number, pdn);

	/* More than a socket's buffer holds. */
	struct ibv_qp_init_attr_ex attr = qp_init_attr(end);
	for (int i = 0; i < MORE_QPS; i++)
		MUST(ibv_create_qp_ex(end->context, &attr));
	shell("test $(rdma resource show qp | sort -u | grep -c lqpn) = %d", MORE_QPS + 1);
	CHECK_OK(ibv_dereg_mr(mr));
	CHECK_LISTED("show", "pd 1 cq 2 qp %d cm_id 0 mr 1 ctx 1 srq 1", MORE_QPS + 1);
}

TEST(those_of_xrc_too)
{
	struct endpoint *end = pair_of(IBV_QPT_XRC_SEND).a;
	int pid = getpid(), sender = end->qp->qp_num, receiver = end->recv_qp->qp_num;
	CHECK_LISTED("show qp link ferrule0/1 lqpn %d", "type XRC_INI state RTS ", sender);
	CHECK_LISTED("show qp link ferrule0/1 lqpn %d", "rqpn %d type XRC_TGT state RTR ", receiver,
		     end->peer.qpn);
	CHECK_LISTED("show srq", "type XRC .*pdn %d pid %d ", end->pd->handle, pid);
	CHECK_LISTED("show cq", "cqn %d .* users 1 ", end->recv_cq->handle);
}
