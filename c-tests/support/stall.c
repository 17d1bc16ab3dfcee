#include "stall.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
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

static void on_call(int number)
{
	(void)number;
	if (faults == 0)
		work();
	faults = 1;
}

void stall_in_call(int number, int argument, uint32_t value, void (*meanwhile)(void))
{
	struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[argument])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	work = meanwhile;
	faults = 0;
	CHECK_OK(sigaction(SIGSYS, &(struct sigaction){ .sa_handler = on_call }, NULL));
	CHECK_OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	CHECK_OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &((struct sock_fprog){ COUNT(code), code })));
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
