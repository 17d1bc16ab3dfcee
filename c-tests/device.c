/* What the device and its port say of themselves. */
#include <arpa/inet.h>
#include <string.h>

#include "support/job.h"

TEST(identity_and_limits)
{
	struct ibv_context *context = device_open(0);
	CHECK_OK(strcmp(ibv_get_device_name(context->device), "ferrule0"));
	CHECK_EQ(context->device->node_type, IBV_NODE_CA);
	CHECK_EQ(context->device->transport_type, IBV_TRANSPORT_IB);
	CHECK(context->num_comp_vectors >= 1);

	struct ibv_device_attr plain, device = device_attr(context).orig_attr;
	CHECK_OK(ibv_query_device(context, &plain));
	CHECK_EQ(plain.max_qp, device.max_qp);
	CHECK_EQ(plain.phys_port_cnt, 1);
	CHECK(device.node_guid != 0);
	CHECK_EQ(device.node_guid, ibv_get_device_guid(context->device));
	CHECK(device.max_pd > 0 && device.max_mr > 0 && device.max_qp > 0 && device.max_mw > 0);
	CHECK(device.max_sge >= 8);
	CHECK(device.atomic_cap != IBV_ATOMIC_NONE);
	CHECK(device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B);
}

TEST(the_port)
{
	struct ibv_context *context = device_open(0);
	struct ibv_port_attr port = port_attr(context);
	CHECK_EQ(port.state, IBV_PORT_ACTIVE);
	CHECK_EQ(port.link_layer, IBV_LINK_LAYER_ETHERNET);
	CHECK(port.active_mtu <= port.max_mtu);
	CHECK(port.max_msg_sz >= 8 * MIB);
	CHECK_EQ(ibv_query_port(context, 0, &port), EINVAL);
	CHECK_EQ(ibv_query_port(context, 2, &port), EINVAL);

	__be16 pkey;
	CHECK_OK(ibv_query_pkey(context, PORT, 0, &pkey));
	CHECK_EQ(ntohs(pkey), 0xffff);
	CHECK_EQ(ibv_get_pkey_index(context, PORT, pkey), 0);
}

TEST(ultra_ethernet_attributes)
{
	struct ibv_device_attr_ex device = device_attr(device_open(0));
	CHECK(device.max_job_ids >= 256);
	CHECK(device.max_job_keys >= 1024);
	CHECK(device.max_addr_entries >= 65536);
	CHECK_EQ(device.device_cap_flags_ex >> 42, 0xff);
	CHECK_EQ((uint32_t)device.device_cap_flags_ex, device.orig_attr.device_cap_flags);
}

TEST(a_smaller_structure_is_not_overrun)
{
	struct ibv_context *context = device_open(0);
	/* As from ibv_query_device, from the header of rdma-core 44, and just short of ours. */
	const size_t sizes[] = { sizeof(struct ibv_device_attr), 400,
				 offsetof(struct ibv_device_attr_ex, max_job_ids),
				 offsetof(struct ibv_device_attr_ex, max_addr_entries) };
	FOR_EACH(size, sizes) {
		note("%zu bytes", *size);
		struct ibv_device_attr_ex *attr =
			(struct ibv_device_attr_ex *)memory_new(sizeof(*attr));
		CHECK_OK(verbs_get_ctx(context)->query_device_ex(context, NULL, attr, *size));
		CHECK_EQ(attr->orig_attr.phys_port_cnt, 1);
		CHECK_BLANK((uint8_t *)attr + *size, sizeof(*attr) - *size + 64);
	}
}

TEST(another_provider_has_none_of_the_new_calls)
{
	static struct ibv_device device;
	struct ibv_context context = { .device = &device };
	struct ibv_pd pd = { .context = &context };
	struct ibv_qp qp = { .context = &context, .pd = &pd };
	struct ibv_mr mr = { .context = &context, .pd = &pd };
	struct ibv_job *job;
	struct ibv_qp_semantics semantics;
	struct ibv_recv_wr64 wr = { 0 }, *bad;

	CHECK_REFUSED(job_alloc(&context, 1), EOPNOTSUPP);
	CHECK_EQ(ibv_import_job(&context, 0, &job), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_jkey(&pd, MUST(job_alloc(device_open(0), 1))), EOPNOTSUPP);
	CHECK_REFUSED(ibv_create_ah_ex(&pd, &(struct ibv_ah_attr_ex){ 0 }), EOPNOTSUPP);
	CHECK_EQ(ibv_attach_mr(&qp, &mr), EOPNOTSUPP);
	CHECK_EQ(ibv_detach_mr(&qp, &mr), EOPNOTSUPP);
	CHECK_EQ(ibv_post_recv64(&qp, &wr, &bad), EOPNOTSUPP);
	CHECK_EQ(ibv_query_qp_semantics(&context, IBV_QPT_RU, PORT, 0, &semantics,
					sizeof(semantics)),
		 EOPNOTSUPP);
}
