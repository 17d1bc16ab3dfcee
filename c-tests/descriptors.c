/* Programs that close descriptors which they never opened, as daemons do. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

/* Ours lie between the first two. The files are also open from KEPT on, for the parent to read. */
enum { FIRST = 3, END = 100, KEPT = 200 };
enum way { CLOSE, CLOSE_RANGE, DUP2, DUP3, RAW_CALL, WAYS };
enum ending { EXIT, CLOSE_DEVICE, FORK, OPEN_AGAIN, ENDINGS };

static const char CONTENT[] = "the program's own";

static void make_files(void)
{
	for (int fd = FIRST; fd < END; fd++) {
		int file = memfd_create("file", 0);
		CHECK_EQ(pwrite(file, CONTENT, sizeof(CONTENT), 0), sizeof(CONTENT));
		CHECK_EQ(dup2(file, KEPT + fd), KEPT + fd);
		CHECK_OK(close(file));
	}
}

/* Reading moves the offset, which the copies share. */
static void check_file(int fd)
{
	char content[2 * sizeof(CONTENT)];
	CHECK_EQ(lseek(fd, 0, SEEK_CUR), 0);
	CHECK_EQ(pread(fd, content, sizeof(content), 0), sizeof(CONTENT));
	CHECK_OK(strcmp(content, CONTENT));
}

static void take_over(enum way way)
{
	if (way == CLOSE_RANGE)
		CHECK_OK(close_range(FIRST, END - 1, 0));
	if (way == RAW_CALL)
		CHECK_OK(syscall(SYS_close_range, FIRST, END - 1, 0));
	for (int fd = FIRST; way == CLOSE && fd < END; fd++)
		close(fd);
	for (int fd = FIRST; fd < END; fd++)
		CHECK_EQ(way == DUP2 ? dup2(KEPT + fd, fd) :
			 way == DUP3 ? dup3(KEPT + fd, fd, O_CLOEXEC) :
				       fcntl(KEPT + fd, F_DUPFD, fd),
			 fd);
}

static void check_files(int channel, int first)
{
	(void)channel;
	for (int fd = FIRST; fd < END; fd++)
		check_file(first + fd);
}

static void close_and_end(int channel, int choice)
{
	(void)channel;
	struct options options = default_options(IBV_QPT_RC);
	options.use_channel = true;
	struct pair pair = pair_open(&options), ru = pair_of(IBV_QPT_RU);
	transfer(pair, IBV_WR_SEND, 8);
	transfer(ru, IBV_WR_SEND, 8);
	/* An event that nobody will read. */
	CHECK_OK(ibv_req_notify_cq(pair.b->recv_cq, 0));
	transfer(pair, IBV_WR_SEND, 8);
	/* Only a hook can make the progress thread finish what it is doing. */
	if (choice % WAYS == RAW_CALL)
		sleep_ms(10 * QUIET_MS);

	take_over(choice % WAYS);
	if (choice / WAYS == CLOSE_DEVICE) {
		CHECK_OK(ibv_destroy_qp(pair.b->qp) || ibv_destroy_cq(pair.b->recv_cq));
		struct endpoint *all[] = { pair.a, pair.b, ru.a, ru.b };
		FOR_EACH(endpoint, all)
			CHECK_OK(ibv_close_device((*endpoint)->context));
	}
	if (choice / WAYS == FORK)
		child_join(child_start(check_files, 0));
	if (choice / WAYS == OPEN_AGAIN)
		transfer(pair_of(IBV_QPT_RC), IBV_WR_RDMA_WRITE, 8);
	check_files(-1, 0);
}

static void leave_files_alone(enum way way)
{
	use_setting("LOG", "off");
	make_files();
	for (enum ending ending = EXIT; ending < ENDINGS; ending++) {
		note("ending %d", ending);
		child_join(child_start(close_and_end, ending * WAYS + way));
		check_files(-1, KEPT);
	}
}

TEST(closed_one_by_one)
{
	leave_files_alone(CLOSE);
}

TEST(closed_as_a_range)
{
	leave_files_alone(CLOSE_RANGE);
}

TEST(replaced)
{
	leave_files_alone(DUP2);
	leave_files_alone(DUP3);
}

TEST(closed_by_a_raw_call)
{
	leave_files_alone(RAW_CALL);
}

static bool is_listener(int fd)
{
	int listens = 0;
	getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){ sizeof(listens) });
	return listens;
}

TEST(the_device_fails_as_a_nic_does)
{
	record_messages();
	struct pair pair = pair_of(IBV_QPT_RC), ru = pair_of(IBV_QPT_RU);
	transfer(pair, IBV_WR_SEND, 8);
	post_recv(pair.b);
	post_recv(ru.b);
	int fd = FIRST;
	while (!is_listener(fd))
		CHECK(++fd < END);
	CHECK_OK(close(fd));

	EXPECT_MESSAGE("the program closed a descriptor of ferrule0, which stops working");
	EXPECT_EVENT(pair.a->context, IBV_EVENT_DEVICE_FATAL);
	EXPECT(pair.b->recv_cq, IBV_WC_WR_FLUSH_ERR);
	EXPECT(ru.b->recv_cq, IBV_WC_WR_FLUSH_ERR);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, 8, IBV_WC_WR_FLUSH_ERR);
	CHECK_BAD_QP(pair.a, sq_sig_all, 1, EIO);
	pair_close(pair);
}

static void send_and_close_from(int channel, int first)
{
	(void)channel;
	struct pair pair = pair_for_exchange(IBV_QPT_RC);
	for (int i = 0; i < 4; i++)
		post_new(pair.a, IBV_WR_RDMA_WRITE, pair.a->buffer.length);
	closefrom(first);
	/* Neither the progress thread nor the exit opens or closes any now. */
	for (int fd = first; fd < END; fd++)
		CHECK_EQ(open("/dev/null", O_RDONLY), fd);
	sleep_ms(1);
	for (int fd = first; fd < END; fd++)
		CHECK_OK(close(fd));
}

TEST(closed_under_traffic)
{
	use_setting("LOG", "off");
	for (int round = 0; round < 30; round++)
		child_join(child_start(send_and_close_from, FIRST));
}

TEST(calls_that_take_nothing)
{
	struct pair pair = pair_of(IBV_QPT_RC);
	transfer(pair, IBV_WR_SEND, 8);
	CHECK_OK(close_range(FIRST, ~0u, CLOSE_RANGE_CLOEXEC));
	for (int fd = FIRST; fd < END; fd++) {
		dup2(fd, fd);
		CHECK(dup2(KEPT, fd) == -1 && errno == EBADF);
		CHECK(dup3(STDERR_FILENO, fd, O_APPEND) == -1 && errno == EINVAL);
	}
	/* As Python's subprocess does. */
	pid_t pid = vfork();
	if (pid == 0) {
		closefrom(0);
		_exit(EXIT_SUCCESS);
	}
	CHECK_EQ(waitpid(pid, NULL, 0), pid);
	record_messages();
	transfer(pair, IBV_WR_SEND, 8);
	EXPECT_NO_EVENT(pair.a->context);
}

static void make_a_mistake(struct ibv_context *context)
{
	CHECK_REFUSED(ibv_create_cq(context, -1, NULL, NULL, 0), EINVAL);
}

/* The progress thread may have a free number for a moment, while it accepts a peer. */
static bool reuse_number(int fd)
{
	for (int64_t start = now_ms(); now_ms() - start < PATIENCE_MS; sleep_ms(1)) {
		int got = fcntl(KEPT + FIRST, F_DUPFD, fd);
		if (got == fd)
			return true;
		close(got);
	}
	return false;
}

TEST(the_standard_streams_are_closed)
{
	int saved = fcntl(STDERR_FILENO, F_DUPFD, KEPT);
	make_files();
	struct pair pair = pair_of(IBV_QPT_RC);
	CHECK_OK(close_range(STDIN_FILENO, STDERR_FILENO, 0));
	/* Its new sockets leave those numbers free. */
	transfer(pair, IBV_WR_SEND, 8);
	int reused = 0;
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		reused += reuse_number(fd);
	make_a_mistake(pair.a->context);
	CHECK_EQ(dup2(saved, STDERR_FILENO), STDERR_FILENO);
	CHECK_EQ(reused, 3);
	check_file(KEPT + FIRST);

	record_messages();
	make_a_mistake(pair.a->context);
	EXPECT_MESSAGE("ibv_create_cq");
	transfer(pair, IBV_WR_SEND, 8);
}

/* As local peers do, but far more often. */
static void keep_calling(int channel, int unused)
{
	(void)unused;
	for (int calls = 0; calls < 20000; calls++)
		CHECK_OK(close(connect_to_first_slot()));
	tell_done(channel);
}

TEST(a_closed_stream_is_replaced_while_peers_connect)
{
	make_files();
	struct pair pair = pair_of(IBV_QPT_RC);
	struct child caller = child_start(keep_calling, 0);
	char done;
	for (int round = 0; recv(caller.channel, &done, 1, MSG_DONTWAIT) < 0; round++) {
		CHECK_OK(close(STDIN_FILENO));
		CHECK_EQ(round % 2 ? dup2(KEPT + FIRST, STDIN_FILENO) :
				     dup3(KEPT + FIRST, STDIN_FILENO, O_CLOEXEC),
			 STDIN_FILENO);
		check_file(STDIN_FILENO);
	}
	child_join(caller);
	transfer(pair, IBV_WR_SEND, 8);
}
