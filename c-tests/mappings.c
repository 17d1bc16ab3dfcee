/* Regions whose pages the program unmaps, replaces, drops, moves or protects. */
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/given_up.h"

enum { READ_WRITE = PROT_READ | PROT_WRITE };

static uint8_t *map(void *at, size_t length, int flags)
{
	uint8_t *data = mmap(at, length, READ_WRITE, MAP_ANONYMOUS | flags, -1, 0);
	CHECK(data != MAP_FAILED && (!at || data == at));
	return data;
}

/* Unseen by the hooks, so that only the call under test can have told them. */
static void map_again(uint8_t *data)
{
	int flags = MAP_ANONYMOUS | MAP_PRIVATE | MAP_FIXED_NOREPLACE;
	CHECK_EQ(syscall(SYS_mmap, data, PIECE, READ_WRITE, flags, -1, 0), data);
}

static struct watched *watch_mapping(int flags)
{
	struct watched *watched = watched_new();
	watch(watched, map(NULL, PIECE, flags));
	return watched;
}

TEST(unmapped)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	CHECK_OK(munmap(watched->data, PIECE));
	check_unreachable(watched, "given up by munmap");
}

TEST(unmapped_and_mapped_again)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	CHECK_OK(munmap(watched->data, PIECE));
	map_again(watched->data);
	check_replaced(watched, "given up by munmap");
}

TEST(unmapped_by_a_raw_call_and_mapped_again)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	CHECK_OK(syscall(SYS_munmap, watched->data, PIECE));
	map(watched->data, PIECE, MAP_PRIVATE);
	check_replaced(watched, "given up by mmap");
}

TEST(mapped_over)
{
	struct watched *watched = watch_mapping(MAP_SHARED);
	map(watched->data, PIECE, MAP_PRIVATE | MAP_FIXED);
	check_replaced(watched, "given up by mmap");
}

static void move(uint8_t *from, uint8_t *to)
{
	CHECK(mremap(from, PIECE, PIECE, MREMAP_MAYMOVE | MREMAP_FIXED, to) == to);
}

TEST(moved_away)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	move(watched->data, map(NULL, PIECE, MAP_PRIVATE));
	map_again(watched->data);
	check_replaced(watched, "given up by mremap");
}

TEST(moved_onto)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	move(map(NULL, PIECE, MAP_PRIVATE), watched->data);
	check_replaced(watched, "given up by mremap");
}

TEST(cut_off)
{
	struct watched *watched = watched_new();
	uint8_t *data = map(NULL, 2 * PIECE, MAP_PRIVATE);
	struct ibv_mr *both = MUST(ibv_reg_mr(watched->rc.b->pd, data, 2 * PIECE, FULL_ACCESS));
	watch(watched, data + PIECE);
	CHECK(mremap(data, 2 * PIECE, PIECE, 0) == data);
	check_unreachable(watched, "given up by mremap");
	check_reachable(watched, both, data);
}

TEST(dropped)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	CHECK_OK(madvise(watched->data, PIECE, MADV_DONTNEED));
	check_replaced(watched, "given up by madvise");
}

TEST(removed_from_their_file)
{
	struct watched *watched = watch_mapping(MAP_SHARED);
	CHECK_OK(madvise(watched->data, PIECE, MADV_REMOVE));
	check_replaced(watched, "given up by madvise");
}

TEST(detached)
{
	struct watched *watched = watched_new();
	int segment = shmget(IPC_PRIVATE, PIECE, 0600);
	uint8_t *data = shmat(segment, NULL, 0);
	CHECK_OK(shmctl(segment, IPC_RMID, NULL));
	watch(watched, data);
	CHECK_OK(shmdt(data));
	check_unreachable(watched, "given up by shmdt");
}

TEST(beyond_a_gap_in_a_detached_segment)
{
	struct watched *watched = watched_new();
	int segment = shmget(IPC_PRIVATE, 3 * PIECE, 0600);
	uint8_t *data = shmat(segment, NULL, 0);
	CHECK_OK(shmctl(segment, IPC_RMID, NULL));
	watch(watched, data + 2 * PIECE);
	CHECK(mmap(data + PIECE, PIECE, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data + PIECE);
	struct pair other = pair_of(IBV_QPT_RC);
	other.a->buffer.data = data + PIECE;
	other.a->buffer.mr = MUST(ibv_reg_mr(other.a->pd, data + PIECE, PIECE, FULL_ACCESS));
	CHECK_OK(shmdt(data));
	check_unreachable(watched, "given up by shmdt");
	COMPLETE_NEW(other.a, IBV_WR_RDMA_READ, KIB, IBV_WC_SUCCESS);
}

TEST(above_the_break)
{
	struct watched *watched = watched_new();
	uint8_t *start = sbrk(2 * PIECE);
	watch(watched, start + PIECE);
	/* Registering may have made malloc move the break too. */
	CHECK(sbrk(0) == start + 2 * PIECE && sbrk(-2 * PIECE) != (void *)-1);
	CHECK(sbrk(2 * PIECE) == start);
	check_replaced(watched, "given up by sbrk");
}

TEST(of_a_library_that_was_closed)
{
	struct watched *watched = watched_new();
	void *library = MUST(dlopen("$ORIGIN/libhas-buffer.so", RTLD_NOW));
	watch(watched, MUST(dlsym(library, "buffer")));
	CHECK_OK(dlclose(library));
	check_unreachable(watched, "given up by dlclose");
}

static void *watch_own_stack(void *watched)
{
	uint8_t data[PIECE];
	watch(watched, data);
	return NULL;
}

TEST(on_the_stack_of_a_thread_that_has_ended)
{
	struct watched *watched = watched_new();
	pthread_t thread;
	CHECK_OK(pthread_create(&thread, NULL, watch_own_stack, watched));
	CHECK_OK(pthread_join(thread, NULL));
	check_unreachable(watched, "given up by the end of its thread");
}

TEST(protected_for_a_while)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	CHECK_OK(mprotect(watched->data, PIECE, PROT_NONE));
	check_unreachable(watched, "protected by mprotect");

	CHECK_OK(mprotect(watched->data, PIECE, PROT_READ));
	struct request request = request_to(watched->ru.a, IBV_WR_RDMA_READ, PIECE, watched->mr);
	COMPLETE(watched->ru.a, &request, IBV_WC_SUCCESS);
	request.opcode = IBV_WR_RDMA_WRITE;
	COMPLETE(watched->ru.a, &request, IBV_WC_REM_ACCESS_ERR);

	CHECK_OK(mprotect(watched->data, PIECE, READ_WRITE));
	check_reachable(watched, watched->mr, watched->data);
}

TEST(calls_that_leave_the_pages)
{
	struct watched *watched = watched_new();
	uint8_t *data = map(NULL, 3 * PIECE, MAP_SHARED) + PIECE;
	watch(watched, data);
	CHECK_OK(munmap(data - PIECE, PIECE));
	CHECK_OK(munmap(data + PIECE, PIECE));
	CHECK(mremap(data, PIECE, 2 * PIECE, 0) == data);
	CHECK_OK(madvise(data, PIECE, MADV_DONTNEED));
	CHECK_OK(madvise(data, PIECE, MADV_DONTFORK));
	/* From the middle of a page, which the kernel refuses. */
	CHECK(munmap(data + 100, 8 * KIB) == -1 && errno == EINVAL);
	CHECK(madvise(data + 100, 8 * KIB, MADV_DONTNEED) == -1 && errno == EINVAL);
	CHECK(mprotect(data + 1, PIECE, PROT_NONE) == -1 && errno == EINVAL);
	CHECK(mmap(data, PIECE, READ_WRITE, MAP_FIXED | MAP_SHARED, -1, 0) == MAP_FAILED);
	CHECK_EQ(errno, EBADF);
	CHECK_OK(dlclose(MUST(dlopen("$ORIGIN/libhas-buffer.so", RTLD_NOW))));
	check_reachable(watched, watched->mr, data);
	EXPECT_NO_MESSAGE();
}

static uint8_t *inherited;

static void unmap_inherited(int channel, int unused)
{
	(void)channel, (void)unused;
	CHECK_OK(munmap(inherited, PIECE));
}

TEST(a_child_unmaps_only_its_own)
{
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	inherited = watched->data;
	child_join(child_start(unmap_inherited, 0));
	check_reachable(watched, watched->mr, watched->data);
}

TEST(through_a_window_an_atomic_and_uc)
{
	struct pair rc = pair_of(IBV_QPT_RC), uc = pair_of(IBV_QPT_UC), bound = pair_sibling(rc);
	struct ibv_mw *window = MUST(ibv_alloc_mw(rc.b->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.send_flags = IBV_SEND_SIGNALED,
		.bind_info = { rc.b->buffer.mr, (uintptr_t)rc.b->buffer.data, 8, REMOTE_ACCESS },
	};
	CHECK_OK(ibv_bind_mw(bound.b->qp, window, &bind));
	EXPECT_OK(bound.b->send_cq);
	record_messages();
	CHECK_OK(munmap(rc.b->buffer.data, 1) || munmap(uc.b->buffer.data, 1));

	COMPLETE_NEW(uc.a, IBV_WR_RDMA_WRITE, 8, IBV_WC_SUCCESS);
	EXPECT_MESSAGE("key %#x*given up by munmap", uc.b->buffer.mr->rkey);
	COMPLETE_NEW(rc.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_WC_REM_ACCESS_ERR);
	bound.a->peer.rkey = window->rkey;
	COMPLETE_NEW(bound.a, IBV_WR_RDMA_READ, 8, IBV_WC_REM_ACCESS_ERR);
}

struct stream {
	struct endpoint *from;
	_Atomic(struct ibv_mr *) target;
};

/* RU, which outlives a refusal. */
static void write_step(void *argument)
{
	struct stream *stream = argument;
	struct request request = request_to(stream->from, IBV_WR_RDMA_WRITE, PIECE, stream->target);
	post(stream->from, &request);
	enum ibv_wc_status status = next_completion(stream->from->send_cq).status;
	CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_REM_ACCESS_ERR);
}

TEST(in_the_middle_of_a_stream)
{
	use_setting("LOG", "off");
	struct watched *watched = watch_mapping(MAP_PRIVATE);
	struct stream stream = { watched->ru.a, watched->mr };
	struct repeater *writer = repeat(write_step, &stream);
	uint8_t *data = watched->data;
	for (int round = 0; round < 200; round++) {
		await_step(writer);
		usleep(round % 20);
		CHECK_OK(mprotect(data, PIECE, round % 2 ? PROT_NONE : READ_WRITE));
		map(data, PIECE, MAP_PRIVATE | MAP_FIXED);
		fill_blank(data, PIECE);
		await_step(writer);
		CHECK_BLANK(data, PIECE);
		stream.target = MUST(ibv_reg_mr(watched->rc.b->pd, data, PIECE, FULL_ACCESS));
	}
	stop_repeating(writer);
}

/* A batch stays inside a region from one short message to the next. */
TEST(behind_short_writes_of_the_same_batch)
{
	enum { WRITES = 30, SIZE = 8 };
	use_setting("LOG", "off");
	FOR_EACH(type, RELIABLE_TYPES) {
		struct options options = default_options(*type);
		options.api = BUILDERS;
		struct pair pair = pair_open(&options);
		transfer(pair, IBV_WR_RDMA_WRITE, SIZE);
		struct buffer sources[3], target = buffer_new(pair.b->pd, PIECE, FULL_ACCESS);
		FOR_EACH(source, sources) {
			*source = buffer_new(pair.a->pd, PIECE, FULL_ACCESS);
			fill_pattern(source->data, PIECE, 1);
		}
		CHECK_OK(munmap(sources[2].data, PIECE));

		struct ibv_qp_ex *qp = MUST(ibv_qp_to_qp_ex(pair.a->qp));
		ibv_wr_start(qp);
		for (int i = 0; i <= WRITES; i++) {
			struct request request =
				request_to(pair.a, IBV_WR_RDMA_WRITE, SIZE, target.mr);
			request.wr_id = i;
			request.remote_addr += i * SIZE;
			request.sge[0] =
				buffer_sge(&sources[i < WRITES ? i / 5 % 2 : 2], i * SIZE, SIZE);
			build(pair.a, &request);
		}
		CHECK_OK(ibv_wr_complete(qp));
		for (int i = 0; i <= WRITES; i++) {
			struct ibv_wc wc = next_completion(pair.a->send_cq);
			CHECK_EQ(wc.status, wc.wr_id < WRITES ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
		}
		CHECK_PATTERN(target.data, WRITES * SIZE, 1);
		CHECK_BLANK(target.data + WRITES * SIZE, SIZE);
		FOR_EACH(source, sources)
			CHECK_OK(ibv_dereg_mr(source->mr));
	}
}
