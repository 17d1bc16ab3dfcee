/* Partitions: the P_Key table, and who can talk to whom. */
#include <arpa/inet.h>
#include <stdio.h>

#include "support/outside.h"
#include "support/stress.h"
#include "support/sysfs.h"

enum { DEFAULT, RED, LIMITED_RED, BLUE, LIMITED_DEFAULT, TABLE_LENGTH, LENGTH = 100 };
static const uint16_t TABLE[] = { 0xffff, 0x8001, 0x0001, 0x8002, 0x7fff };

static const enum ibv_qp_type TYPES[] = { IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND };

static void use_table(void)
{
	use_setting("PKEYS", "0xffff,0x8001,0x0001,0x8002,0x7fff");
}

static struct endpoint *member_of(enum ibv_qp_type type, uint16_t index)
{
	struct options options = default_options(type);
	options.attr.pkey_index = index;
	options.attr.timeout = 12;
	options.attr.retry_cnt = 1;
	options.buffer_size = 256 * KIB;
	return endpoint_open(&options);
}

static struct pair pair_in(enum ibv_qp_type type, uint16_t a, uint16_t b)
{
	note("%s from %#x to %#x", type_name(type), TABLE[a], TABLE[b]);
	return pair_connect(member_of(type, a), member_of(type, b));
}

static uint32_t violations(const struct endpoint *endpoint)
{
	return port_attr(endpoint->context).bad_pkey_cntr;
}

static void check_table(const uint16_t *table, int length)
{
	struct ibv_context *context = device_open(0);
	CHECK_EQ(port_attr(context).pkey_tbl_len, length);
	CHECK_EQ(device_attr(context).orig_attr.max_pkeys, length);
	__be16 pkey;
	for (int index = 0; index < length; index++) {
		CHECK_OK(ibv_query_pkey(context, PORT, index, &pkey));
		CHECK_EQ(ntohs(pkey), table[index]);
		CHECK_EQ(ibv_get_pkey_index(context, PORT, pkey), index);

		char path[128], text[8];
		snprintf(path, sizeof(path), PORT_FILE("pkeys/%d"), index);
		snprintf(text, sizeof(text), "0x%04x", table[index]);
		CHECK_TEXT(line_of(path), text);
	}
	CHECK_EQ(ibv_query_pkey(context, PORT, length, &pkey), -1);

	struct endpoint *beyond = member_of(IBV_QPT_RC, length);
	struct ibv_qp_attr attr = transition_attr(beyond, IBV_QPS_INIT);
	CHECK_EQ(ibv_modify_qp(beyond->qp, &attr, RC_INIT_MASK), EINVAL);
}

TEST(one_key_by_default)
{
	check_table(TABLE, 1);
}

TEST(the_table_of_the_setting)
{
	use_table();
	check_table(TABLE, TABLE_LENGTH);
}

TEST(members_talk_if_one_is_full)
{
	static const uint16_t pairs[][2] = {
		{ RED, RED },
		{ RED, LIMITED_RED },
		{ LIMITED_RED, RED },
		{ DEFAULT, LIMITED_DEFAULT },
		{ LIMITED_DEFAULT, DEFAULT },
	};
	static const size_t lengths[] = { 8, 8, KIB, 40 * KIB, 200 * KIB };
	use_table();
	FOR_EACH(type, TYPES) {
		FOR_EACH(indices, pairs) {
			struct pair pair = pair_in(*type, (*indices)[0], (*indices)[1]);
			CHECK_EQ(query_qp(pair.a->qp).pkey_index, (*indices)[0]);
			FOR_EACH(opcode, DATA_OPCODES) {
				FOR_EACH(length, lengths) {
					if (supports(*type, *opcode) &&
					    (*type != IBV_QPT_UD || *length <= KIB))
						transfer(pair, *opcode, *length);
				}
			}
			CHECK_EQ(violations(pair.b), 0);
		}
	}
}

static void check_dropped(struct pair pair)
{
	uint32_t before = violations(pair.b);
	bool is_reliable = is_like_rc(pair.a->options.type);
	fill_pattern(pair.a->buffer.data, LENGTH, 1);
	fill_blank(pair.b->buffer.data, GRH_SIZE + LENGTH);
	post_recv(pair.b);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH,
		     is_reliable ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
	CHECK_SOON(violations(pair.b) > before, true);
	EXPECT_NOTHING(pair.b->recv_cq);
	CHECK_BLANK(pair.b->buffer.data, GRH_SIZE + LENGTH);
	CHECK_STATE(pair.b, IBV_QPS_RTS);
}

TEST(others_do_not)
{
	static const uint16_t pairs[][2] = {
		{ RED, BLUE },
		{ RED, DEFAULT },
		{ DEFAULT, RED },
		{ LIMITED_RED, LIMITED_RED },
		{ LIMITED_DEFAULT, LIMITED_DEFAULT },
	};
	use_table();
	use_setting("LOG", "off");
	FOR_EACH(type, TYPES) {
		FOR_EACH(indices, pairs)
			check_dropped(pair_in(*type, (*indices)[0], (*indices)[1]));
	}
}

TEST(another_partition_is_explained)
{
	use_table();
	struct pair pair = pair_in(IBV_QPT_UD, RED, BLUE);
	const char *counter = PORT_FILE("counters/port_rcv_constraint_errors");
	uint64_t before = number_of(counter);
	record_messages();
	check_dropped(pair);
	EXPECT_MESSAGE("QP %#x drops a packet from *: its P_Key is 0x8001, ours 0x8002: it is of "
		       "another partition",
		       pair.b->qp->qp_num);
	CHECK_EQ(number_of(counter), before + 1);
}

TEST(limited_membership_is_explained)
{
	use_table();
	struct pair pair = pair_in(IBV_QPT_UC, LIMITED_RED, LIMITED_RED);
	record_messages();
	check_dropped(pair);
	EXPECT_MESSAGE("its P_Key is 0x0001, ours 0x0001: both are limited members");
}

TEST(a_drained_queue_pair_moves_to_another)
{
	use_table();
	use_setting("LOG", "off");
	for (int side = 0; side < 2; side++) {
		struct pair pair = pair_in(IBV_QPT_RC, DEFAULT, DEFAULT);
		struct ibv_qp *qp = (side ? pair.b : pair.a)->qp;
		for (int i = 0; i < 4; i++)
			transfer(pair, IBV_WR_SEND, 8);
		struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .pkey_index = BLUE };
		CHECK_OK(set_state(qp, IBV_QPS_SQD));
		CHECK_OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX));
		CHECK_OK(set_state(qp, IBV_QPS_RTS));
		check_dropped(pair);
	}
}

TEST(a_group_has_members_of_several)
{
	static const bool reaches[][TABLE_LENGTH] = {
		[DEFAULT] = { [DEFAULT] = true, [LIMITED_DEFAULT] = true },
		[RED] = { [RED] = true, [LIMITED_RED] = true },
		[LIMITED_RED] = { [RED] = true },
		[BLUE] = { [BLUE] = true },
		[LIMITED_DEFAULT] = { [DEFAULT] = true },
	};
	use_table();
	use_setting("LOG", "off");
	struct endpoint *members[TABLE_LENGTH];
	struct address group = { .qpn = 0xffffff };
	CHECK_EQ(inet_pton(AF_INET6, "::ffff:239.1.2.3", &group.gid), 1);
	for (int i = 0; i < TABLE_LENGTH; i++) {
		members[i] = member_of(IBV_QPT_UD, i);
		endpoint_connect(members[i], group);
		CHECK_OK(ibv_attach_mcast(members[i]->qp, &group.gid, 0));
		post_recv(members[i]);
	}
	for (int from = 0; from < TABLE_LENGTH; from++) {
		COMPLETE_NEW(members[from], IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
		for (int to = 0; to < TABLE_LENGTH; to++) {
			if (reaches[from][to]) {
				CHECK_EQ(EXPECT_OK(members[to]->recv_cq).src_qp,
					 members[from]->qp->qp_num);
				post_recv(members[to]);
			}
		}
	}
	FOR_EACH(member, members)
		EXPECT_NOTHING((*member)->recv_cq);
	CHECK_EQ(violations(members[0]), 5 * 5 - 7);
}

TEST(ru_has_none)
{
	use_table();
	struct pair pair = pair_of(IBV_QPT_RU);
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .pkey_index = RED };
	CHECK_EQ(ibv_modify_qp(pair.a->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX), EOPNOTSUPP);
}
