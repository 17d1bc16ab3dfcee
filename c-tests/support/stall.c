#include "stall.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *guarded;
static void (*work)(void);
static volatile sig_atomic_t faults;

/* Unseen by the hooks, which would keep the device off the page. */
static void protect(int rights)
{
	CHECK_OK(syscall(SYS_mprotect, guarded, 1, rights));
}

static void on_fault(int number)
{
	(void)number;
	work();
	protect(PROT_READ | PROT_WRITE);
	faults++;
}

void stall_at(void *page, void (*meanwhile)(void))
{
	guarded = page;
	work = meanwhile;
	faults = 0;
	CHECK_OK(sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = on_fault }, NULL));
	protect(PROT_NONE);
}

void check_stalled(void)
{
	CHECK_EQ(faults, 1);
}

void stall_in(struct ibv_qp *qp, const struct buffer *buffer, void (*meanwhile)(void))
{
	struct ibv_sge *sge = (struct ibv_sge *)memory_new(sizeof(*sge));
	struct ibv_recv_wr *bad, wr = { .sg_list = sge, .num_sge = 1 };
	*sge = buffer_sge(buffer, 0, buffer->length);
	stall_at(sge, meanwhile);
	CHECK_OK(ibv_post_recv(qp, &wr, &bad));
	check_stalled();
}
