/* The NICs of --like: what each shows, how its peers are addressed, and what it refuses. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "support/outside.h"
#include "support/sysfs.h"
#include "support/work.h"

enum { LENGTH = 100, MULTICAST_QPN = 0xffffff, MULTICAST_LID = 0xc001, NEXT_HEADER_BTH = 0x1b };

static const char PERFTEST_GROUP[] = "ff01:0:2:c985::";

static union ibv_gid gid_from(const char *text)
{
	union ibv_gid gid;
	CHECK_EQ(inet_pton(AF_INET6, text, &gid), 1);
	return gid;
}

static bool is_same(union ibv_gid a, union ibv_gid b)
{
	return memcmp(&a, &b, sizeof(a)) == 0;
}

/* Within the limits of every profile. */
static struct options modest_options(enum ibv_qp_type type, int gid_index)
{
	struct options options = default_options(type);
	options.gid_index = gid_index;
	options.cap.max_send_sge = options.cap.max_recv_sge = 2;
	options.attr.max_rd_atomic = options.attr.max_dest_rd_atomic = 8;
	return options;
}

static struct pair pair_on(enum ibv_qp_type type, int gid_index)
{
	struct options options = modest_options(type, gid_index);
	return pair_open(&options);
}

/* Sends a datagram, checks its bytes and gives its receive's completion. */
static struct ibv_wc send_datagram(struct pair pair)
{
	fill_pattern(pair.a->buffer.data, LENGTH, 7);
	fill_blank(pair.b->buffer.data, GRH_SIZE + LENGTH);
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	struct ibv_wc wc = EXPECT_OK(pair.b->recv_cq);
	CHECK_EQ(wc.byte_len, GRH_SIZE + LENGTH);
	CHECK_PATTERN(pair.b->buffer.data + GRH_SIZE, LENGTH, 7);
	return wc;
}

static struct ibv_grh *grh_of(const struct endpoint *endpoint)
{
	return (struct ibv_grh *)endpoint->buffer.data;
}

/* Sends one back, to the address that libibverbs makes of its completion. Gives that address. */
static struct ibv_ah_attr answer(struct pair pair, struct ibv_wc wc)
{
	struct ibv_ah_attr attr;
	CHECK_OK(ibv_init_ah_from_wc(pair.b->context, PORT, &wc, grh_of(pair.b), &attr));
	pair.b->ah = MUST(ibv_create_ah(pair.b->pd, &attr));
	pair.b->peer.qpn = wc.src_qp;
	send_datagram((struct pair){ pair.b, pair.a });
	return attr;
}

/* RoCE */

TEST(each_connectx_entry_carries_traffic_and_shows_in_the_grh)
{
	use_setting("LIKE", "connectx-6");
	for (int index = 0; index < 4; index++) {
		note("GID %d", index);
		struct pair connected = pair_on(IBV_QPT_RC, index);
		FOR_EACH(opcode, DATA_OPCODES)
			transfer(connected, *opcode, 5000);

		struct pair pair = pair_on(IBV_QPT_UD, index);
		struct ibv_wc wc = send_datagram(pair);
		CHECK(wc.wc_flags & IBV_WC_GRH);
		CHECK_EQ(wc.slid, 0);
		if (index != 3) {
			CHECK(is_same(grh_of(pair.b)->sgid, device_gid(pair.a->context, index)));
			CHECK_EQ(grh_of(pair.b)->next_hdr, index % 2 ? IPPROTO_UDP : NEXT_HEADER_BTH);
			CHECK_EQ(grh_of(pair.b)->hop_limit, 1);
		}
		CHECK_EQ(answer(pair, wc).grh.sgid_index, index);
	}
}

TEST(a_link_local_entry_reaches_no_ipv4_gid)
{
	use_setting("LIKE", "connectx-6");
	struct endpoint *a = pair_on(IBV_QPT_UD, 0).a;
	struct ibv_ah_attr attr = path_to(a, device_gid(a->context, 3));
	record_messages();
	CHECK_REFUSED(ibv_create_ah(a->pd, &attr), EINVAL);
	EXPECT_MESSAGE("GID 0 is fe80::* and cannot reach 127.0.0.1; compare the GID indices");
}

TEST(a_container_has_no_entry_0)
{
	use_setting("LIKE", "connectx-6-container");
	struct pair pair = pair_on(IBV_QPT_UD, 7);
	CHECK_EQ(answer(pair, send_datagram(pair)).grh.sgid_index, 7);

	struct ibv_gid_entry entry;
	CHECK_EQ(ibv_query_gid_ex(pair.a->context, PORT, 3, &entry, 0), ENODATA);
	CHECK_EQ(ibv_query_gid_ex(pair.a->context, PORT, 254, &entry, 0), ENODATA);
	CHECK_EQ(ibv_query_gid_ex(pair.a->context, PORT, 255, &entry, 0), EINVAL);
	struct ibv_ah_attr attr = path_to(pair.a, pair.a->peer.gid);
	attr.grh.sgid_index = 3;
	CHECK_REFUSED(ibv_create_ah(pair.a->pd, &attr), ENODATA);
}

/* `a` sends to a group that `b` has joined. */
static void check_group(struct pair pair, uint16_t lid)
{
	union ibv_gid group = gid_from(PERFTEST_GROUP), other = group;
	other.raw[15]++;
	CHECK_OK(ibv_attach_mcast(pair.b->qp, &group, lid));
	pair.a->peer.qpn = MULTICAST_QPN;

	struct ibv_ah_attr attr = path_to(pair.a, other);
	attr.dlid = lid;
	pair.a->ah = MUST(ibv_create_ah(pair.a->pd, &attr));
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH + 1, IBV_WC_SUCCESS);
	EXPECT_NOTHING(pair.b->recv_cq);

	attr.grh.dgid = group;
	pair.a->ah = MUST(ibv_create_ah(pair.a->pd, &attr));
	CHECK(send_datagram(pair).wc_flags & IBV_WC_GRH);
	CHECK(is_same(grh_of(pair.b)->dgid, group));
	CHECK_OK(ibv_detach_mcast(pair.b->qp, &group, lid));
}

TEST(a_link_local_entry_sends_to_any_multicast_gid)
{
	use_setting("LIKE", "connectx-6");
	check_group(pair_on(IBV_QPT_UD, 0), 0);
}

/* As a program that is linked with libmlx5 finds it. */
#define MLX5(name)                                                                                 \
	(MUST(dlopen("libmlx5.so.1", RTLD_NOW | RTLD_GLOBAL)),                                     \
	 (__typeof__(&name))MUST(dlsym(RTLD_DEFAULT, #name)))

TEST(a_connectx_answers_the_query_of_mlx5_and_has_no_direct_verbs)
{
	use_setting("LIKE", "connectx-6");
	struct mlx5dv_context attrs = { .flags = UINT64_MAX, .comp_mask = UINT64_MAX };
	__typeof__(&mlx5dv_query_device) query = MLX5(mlx5dv_query_device);
	struct ibv_context *context = device_open(0);
	CHECK_OK(query(context, &attrs));
	CHECK_EQ(attrs.flags | attrs.comp_mask, 0);

	CHECK(!MLX5(mlx5dv_is_supported)(context->device));
	struct mlx5dv_context_attr devx = { .flags = MLX5DV_CONTEXT_FLAGS_DEVX };
	CHECK_REFUSED(MLX5(mlx5dv_open_device)(context->device, &devx), EOPNOTSUPP);
}

TEST(another_vendors_nic_refuses_the_query_of_mlx5)
{
	use_setting("LIKE", "e810");
	struct mlx5dv_context attrs = { 0 };
	CHECK_EQ(MLX5(mlx5dv_query_device)(device_open(0), &attrs), EOPNOTSUPP);
}

/* InfiniBand */

static struct ibv_ah_attr lid_path(const struct endpoint *to)
{
	return (struct ibv_ah_attr){ .dlid = port_attr(to->context).lid, .port_num = PORT };
}

static void connect_by_lid(struct endpoint *from, const struct endpoint *to)
{
	from->peer = endpoint_address(to);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = transition_attr(from, state);
		attr.ah_attr = lid_path(to);
		CHECK_OK(ibv_modify_qp(from->qp, &attr, transition_mask(from->options.type, state)));
		if (state == IBV_QPS_RTS && from->options.type == IBV_QPT_UD)
			from->ah = MUST(ibv_create_ah(from->pd, &attr.ah_attr));
	}
}

static struct pair infiniband_pair(enum ibv_qp_type type, uint64_t wc_flags)
{
	use_setting("LIKE", "infiniband");
	struct options options = modest_options(type, 0);
	options.wc_flags = wc_flags;
	struct pair pair = { .a = endpoint_open(&options) };
	options.device = device_count() - 1;
	pair.b = endpoint_open(&options);
	connect_by_lid(pair.a, pair.b);
	connect_by_lid(pair.b, pair.a);
	return pair;
}

TEST(a_lid_is_enough_to_connect)
{
	FOR_EACH(type, CONNECTED_TYPES) {
		struct pair pair = infiniband_pair(*type, 0);
		FOR_EACH(opcode, DATA_OPCODES)
			if (supports(*type, *opcode))
				transfer(pair, *opcode, 5000);
		CHECK_EQ(query_qp(pair.a->qp).ah_attr.dlid, port_attr(pair.b->context).lid);
	}
}

TEST(a_datagram_tells_its_lid_and_has_a_grh_only_if_sent_with_one)
{
	struct pair pair = infiniband_pair(IBV_QPT_UD, IBV_WC_EX_WITH_SLID | IBV_WC_EX_WITH_SL);
	uint16_t lid = port_attr(pair.a->context).lid;
	for (int is_global = 0; is_global <= 1; is_global++) {
		note("is_global %d", is_global);
		struct ibv_ah_attr attr = lid_path(pair.b);
		attr.sl = 5 + is_global;
		attr.is_global = is_global;
		attr.grh.dgid = pair.a->peer.gid;
		pair.a->ah = MUST(ibv_create_ah(pair.a->pd, &attr));

		struct ibv_wc wc = send_datagram(pair);
		CHECK_EQ(wc.wc_flags, is_global ? IBV_WC_GRH : 0);
		CHECK_EQ(wc.slid, lid);
		CHECK_EQ(wc.sl, attr.sl);
		CHECK_EQ(wc.src_qp, pair.a->qp->qp_num);
		if (is_global)
			CHECK(is_same(grh_of(pair.b)->sgid, device_gid(pair.a->context, 0)));
		CHECK_EQ(answer(pair, wc).is_global, is_global);
	}

	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	CHECK_EQ(ibv_wc_read_slid(start_poll(pair.b->recv_cq)), lid);
}

TEST(an_infiniband_address_needs_the_right_lid)
{
	struct pair pair = infiniband_pair(IBV_QPT_UD, 0);
	struct ibv_ah_attr attr = path_to(pair.a, pair.a->peer.gid);
	record_messages();
	CHECK_REFUSED(ibv_create_ah(pair.a->pd, &attr), EINVAL);
	EXPECT_MESSAGE("dlid is 0, but an InfiniBand port needs its peer's LID");
	attr.dlid = port_attr(pair.b->context).lid + 1;
	CHECK_REFUSED(ibv_create_ah(pair.a->pd, &attr), EINVAL);
	EXPECT_MESSAGE("dlid is 0x*, but fe80::* has LID 0x");

	attr = (struct ibv_ah_attr){ .dlid = MULTICAST_LID, .port_num = PORT };
	CHECK_REFUSED(ibv_create_ah(pair.a->pd, &attr), EINVAL);
	union ibv_gid group = gid_from(PERFTEST_GROUP);
	CHECK_EQ(ibv_attach_mcast(pair.b->qp, &group, 0), EINVAL);
	check_group(pair, MULTICAST_LID);
}

TEST(an_infiniband_port_has_one_gid_which_ends_in_its_guid)
{
	use_setting("LIKE", "infiniband");
	struct ibv_context *context = device_open(0);
	struct ibv_gid_entry entries[8];
	CHECK_EQ(ibv_query_gid_table(context, entries, COUNT(entries), 0), 1);
	CHECK_EQ(entries[0].gid_type, IBV_GID_TYPE_IB);
	CHECK_EQ(entries[0].ndev_ifindex, 0);
	CHECK_EQ(entries[0].gid.global.subnet_prefix, gid_from("fe80::").global.subnet_prefix);
	CHECK_EQ(entries[0].gid.global.interface_id, ibv_get_device_guid(context->device));
	CHECK_EQ(port_attr(context).flags, 0);
}

/* Limits and features */

TEST(an_e810_refuses_what_it_lacks)
{
	use_setting("LIKE", "e810");
	struct pair pair = pair_on(IBV_QPT_RC, 1);
	struct endpoint *a = pair.a;
	transfer(pair, IBV_WR_RDMA_READ, 5000);
	struct ibv_device_attr_ex attr = device_attr(a->context);
	CHECK_EQ(attr.orig_attr.atomic_cap, IBV_ATOMIC_NONE);
	CHECK_EQ(attr.orig_attr.max_srq_wr + attr.max_dm_size + attr.hca_core_clock, 0);
	CHECK_EQ(attr.device_cap_flags_ex & (IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_RU), 0);

	record_messages();
	CHECK_BAD_QP(a, qp_type, IBV_QPT_UC, EOPNOTSUPP);
	EXPECT_MESSAGE("irdma0 has no UC, since it is like e810");
	CHECK_BAD_QP(a, qp_type, IBV_QPT_RU, EOPNOTSUPP);
	CHECK_BAD_QP(a, comp_mask, IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, EOPNOTSUPP);
	struct request add = request_new(a, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
	CHECK_EQ(try_post(a, &add), EOPNOTSUPP);

	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_cq_init_attr_ex cq = { .cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP };
	CHECK_REFUSED(ibv_create_srq(a->pd, &srq), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_cq_ex(a->context, &cq), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_mw(a->pd, IBV_MW_TYPE_1), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_null_mr(a->pd), EOPNOTSUPP);
	CHECK_REFUSED(try_open_xrcd(a->context, -1, 0), EOPNOTSUPP);
	CHECK_BAD_QP(a, qp_type, IBV_QPT_XRC_SEND, EOPNOTSUPP);
	CHECK_REFUSED(ibv_reg_mr(a->pd, a->buffer.data, 8, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
	CHECK_EQ(attr.odp_caps.general_caps | attr.odp_caps.per_transport_caps.rc_odp_caps |
			 attr.xrc_odp_caps | (attr.device_cap_flags_ex & IBV_DEVICE_XRC),
		 0);
	struct ibv_mr_init_attr chosen = {
		.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_RKEY,
		.addr = a->buffer.data,
		.length = 8,
		.rkey = 5,
	};
	CHECK_REFUSED(ibv_reg_mr_ex(a->pd, &chosen), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_td(a->context, &(struct ibv_td_init_attr){ 0 }), EOPNOTSUPP);
	CHECK_REFUSED(ibv_alloc_dm(a->context, &(struct ibv_alloc_dm_attr){ .length = 8 }),
		      EOPNOTSUPP);
}

TEST(the_lower_of_a_profile_and_a_setting_is_enforced)
{
	use_setting("MAX_SGE", "4");
	use_setting("LIKE", "e810");
	use_setting("MAX_INLINE_DATA", "200");
	struct endpoint *a = pair_on(IBV_QPT_RC, 1).a;
	CHECK_EQ(device_attr(a->context).orig_attr.max_sge, 4);
	CHECK_BAD_QP(a, cap.max_send_sge, 5, EINVAL);
	CHECK_BAD_QP(a, cap.max_inline_data, 102, EINVAL);
	CHECK_BAD_QP(a, cap.max_send_wr, 8128, EINVAL);
	CHECK_REFUSED(ibv_create_cq(a->context, 1048575, NULL, NULL, 0), EINVAL);

	struct endpoint *sibling = endpoint_sibling(a);
	advance_to(sibling, IBV_QPS_INIT);
	struct ibv_qp_attr attr = transition_attr(sibling, IBV_QPS_RTR);
	attr.max_dest_rd_atomic = 9;
	CHECK_EQ(ibv_modify_qp(sibling->qp, &attr, RC_RTR_MASK), EINVAL);
}

TEST(soft_roce_has_short_messages_and_lists)
{
	use_setting("LIKE", "soft-roce");
	struct options options = modest_options(IBV_QPT_RC, 1);
	options.buffer_size = 8 * MIB + 1;
	struct pair pair = pair_open(&options);
	transfer(pair, IBV_WR_RDMA_WRITE, 8 * MIB);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, 8 * MIB + 1, IBV_WC_LOC_LEN_ERR);

	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 1, .max_sge = 28 } };
	CHECK_REFUSED(ibv_create_srq(pair.a->pd, &srq), EINVAL);
	srq.attr.max_sge = 27;
	MUST(ibv_create_srq(pair.a->pd, &srq));
	CHECK(ibv_rereg_mr(pair.a->buffer.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) != 0);
	CHECK_EQ(errno, EOPNOTSUPP);
}

static void use_profile(const char *text)
{
	int file = memfd_create("profile", 0);
	CHECK(dprintf(file, "%s", text) > 0);
	char path[32];
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	use_setting("LIKE", path);
}

/* The limit is shown as 2, and no third can be made. Gives the second. */
#define TWO_AT_MOST(limit, call)                                                                   \
	__extension__({                                                                            \
		CHECK_EQ(limit, 2);                                                                \
		MUST(call);                                                                        \
		__typeof__(call) second = MUST(call);                                              \
		CHECK_REFUSED(call, ENOMEM);                                                       \
		second;                                                                            \
	})

TEST(the_limits_of_a_file_are_shown_and_enforced)
{
	use_profile("[limits]\nmax_pd = 2\nmax_cq = 2\nmax_mr = 2\nmax_mw = 2\nmax_srq = 2\n"
		    "max_ah = 2\nmax_qp = 2\nmax_srq_wr = 7\nmax_mr_size = 4096\nmax_dm_size = 16\n"
		    "max_mcast_grp = 1\nmax_cqe = 9\n");
	struct ibv_context *context = device_open(0);
	struct ibv_device_attr attr = device_attr(context).orig_attr;
	struct ibv_pd *pd = TWO_AT_MOST(attr.max_pd, ibv_alloc_pd(context));
	struct ibv_cq *cq = TWO_AT_MOST(attr.max_cq, ibv_create_cq(context, 9, NULL, NULL, 0));
	CHECK_EQ(ibv_resize_cq(cq, 10), EINVAL);
	TWO_AT_MOST(attr.max_mw, ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	CHECK_REFUSED(ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){ .length = 17 }), EINVAL);

	static char memory[4097];
	CHECK_REFUSED(ibv_reg_mr(pd, memory, attr.max_mr_size + 1, 0), EINVAL);
	TWO_AT_MOST(attr.max_mr, ibv_reg_mr(pd, memory, 4096, 0));

	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 8, .max_sge = 1 } };
	CHECK_REFUSED(ibv_create_srq(pd, &srq), EINVAL);
	srq.attr.max_wr = 7;
	TWO_AT_MOST(attr.max_srq, ibv_create_srq(pd, &srq));

	struct ibv_ah_attr path = { .grh.dgid = device_gid(context, 0), .is_global = 1, .port_num = PORT };
	TWO_AT_MOST(attr.max_ah, ibv_create_ah(pd, &path));

	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_UD };
	struct ibv_qp *qp = TWO_AT_MOST(attr.max_qp, ibv_create_qp(pd, &init));
	union ibv_gid group = gid_from("::ffff:239.0.0.1"), other = gid_from("::ffff:239.0.0.2");
	CHECK_OK(ibv_attach_mcast(qp, &group, 0));
	CHECK_EQ(ibv_attach_mcast(qp, &other, 0), ENOMEM);
}

/* Sysfs */

static const char *resolved(const char *path)
{
	static char real[PATH_MAX];
	return MUST(realpath(path, real));
}

#define FUNCTION "/sys/devices/pci00f0:00/00f0:00:01.0/00f0:01:00.0"

TEST(every_way_to_the_pci_function_leads_to_one_folder)
{
	use_setting("LIKE", "connectx-6");
	/* The ways of UCX and NCCL, before any device is listed. */
	CHECK_TEXT(resolved("/sys/bus/pci/devices/00f0:01:00.0"), FUNCTION);
	CHECK_TEXT(resolved("/sys/class/pci_bus/00f0:01/../../00f0:01:00.0"), FUNCTION);
	CHECK_TEXT(resolved(CLASS "/mlx5_0/device"), FUNCTION);
	CHECK_TEXT(resolved(device_open(0)->device->ibdev_path), FUNCTION "/infiniband/mlx5_0");
	CHECK_TEXT(resolved(FUNCTION "/../../../system"), "/sys/devices/system");

	CHECK_TEXT(strrchr(resolved(CLASS "/mlx5_0/device/driver"), '/'), "/mlx5_core");
	CHECK_TEXT(line_of(FUNCTION "/numa_node"), "0");
	CHECK_TEXT(line_of(FUNCTION "/../class"), "0x060400");
	CHECK_TEXT(line_of("/sys/bus/pci/devices/00f0:01:00.0/vendor"), "0x15b3");
	CHECK_TEXT(line_of(FUNCTION "/infiniband/mlx5_0/ports/1/state"), "4: ACTIVE");
	CHECK_TEXT(line_of(CLASS "/mlx5_0/ports/1/gid_attrs/types/2"), "IB/RoCE v1");
}
