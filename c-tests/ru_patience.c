/* The RU failures that take seconds. They sleep through them, so they can run beside other tests.
 */
#include "support/child.h"
#include "support/job.h"
#include "support/outside.h"
#include "support/work.h"

enum { JOB = 42, LENGTH = 3000 };

static void sleeper(int channel, int job_id)
{
	connect_over(channel, ru_open(job_id, absolute_qpn(9, 9)));
	hear_done(channel);
}

/* Keeps `healthy` busy until the request of `doomed` ends, and gives the time that it took. */
static int64_t outlast(struct endpoint *doomed, struct pair healthy, enum ibv_wc_status status)
{
	int64_t start = now_ms();
	struct request request = request_new(doomed, IBV_WR_SEND, LENGTH);
	request.wr_id = 1;
	post(doomed, &request);

	struct ibv_wc wc;
	int rounds = 0;
	do {
		CHECK(now_ms() - start < 2 * PATIENCE_MS);
		post_new(healthy.a, IBV_WR_RDMA_WRITE, LENGTH);
		wc = next_completion(healthy.a->send_cq);
		CHECK(wc.wr_id == 1 || wc.status == IBV_WC_SUCCESS);
		sleep_ms(10);
		rounds++;
	} while (wc.wr_id != 1);
	CHECK_EQ(wc.status, status);
	CHECK(rounds > 10);

	EXPECT_OK(healthy.a->send_cq);
	CHECK_STATE(healthy.a, IBV_QPS_RTS);
	return now_ms() - start;
}

TEST(a_send_that_never_finds_a_receive)
{
	struct pair pair = pair_of(IBV_QPT_RU);
	CHECK(outlast(pair.a, pair, IBV_WC_RNR_RETRY_EXC_ERR) >= 1000);
	transfer(pair, IBV_WR_SEND, LENGTH);
}

TEST(a_silent_peer_delays_no_other)
{
	use_setting("PEER_TIMEOUT", "1");
	struct child child = child_start(sleeper, JOB + 1);
	struct endpoint *self = connect_over(child.channel, ru_open(JOB, ANY_QPN));
	COMPLETE_NEW(self, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_SUCCESS);
	struct endpoint doomed = endpoint_redirected(self, self->peer);

	/* Stopped, it keeps its number and answers nothing. */
	child_stop(child);
	outlast(&doomed, pair_connect(self, ru_open(JOB, ANY_QPN)), IBV_WC_RETRY_EXC_ERR);
	child_kill(child);
}
