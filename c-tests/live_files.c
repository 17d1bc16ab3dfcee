/* A port's files follow its interface. Each case makes a namespace of its own, which needs root. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "support/network.h"
#include "support/sysfs.h"
#include "support/work.h"

#define EMPTY_GID "0000:0000:0000:0000:0000:0000:0000:0000"

static struct ibv_context *open_on_veth(void)
{
	network_enter();
	veth_add("near", 0);
	shell("ip address add 192.0.2.1/24 dev near");
	await_running("near");
	use_setting("NETDEV", "near");
	return device_open(0);
}

static const char *gid_file(const char *folder, int index)
{
	static char path[128];
	snprintf(path, sizeof(path), PORT_FILE("%s/%d"), folder, index);
	return path;
}

static void check_empty(int index)
{
	static const char *const attributes[] = { "gid_attrs/types", "gid_attrs/ndevs" };
	char byte;

	CHECK_TEXT(line_of(gid_file("gids", index)), EMPTY_GID);
	FOR_EACH(folder, attributes) {
		int fd = open(gid_file(*folder, index), O_RDONLY);
		CHECK(fd >= 0 && read(fd, &byte, 1) < 0 && errno == EINVAL);
		FILE *file = MUST(fopen(gid_file(*folder, index), "r"));
		CHECK(fgetc(file) == EOF && ferror(file));
	}
}

TEST(gids_come_and_go)
{
	struct ibv_context *context = open_on_veth();
	struct ibv_gid_entry entry;
	int length = port_attr(context).gid_tbl_len, index = 0;

	check_empty(length - 1);
	CHECK(access(gid_file("gids", length), F_OK) < 0);
	while (ibv_query_gid_ex(context, PORT, index, &entry, 0) == 0)
		index++;
	check_empty(index);

	shell("ip address add 192.0.2.9/32 dev near");
	CHECK_TEXT(line_of(gid_file("gids", index)), "0000:0000:0000:0000:0000:ffff:c000:0209");
	CHECK_TEXT(line_of(gid_file("gid_attrs/types", index)), "RoCE v2");
	CHECK_TEXT(line_of(gid_file("gid_attrs/ndevs", index)), "near");
	shell("ip address del 192.0.2.9/32 dev near");
	check_empty(index);
}

TEST(an_open_file_is_read_anew_from_its_start)
{
	open_on_veth();
	int unread = open(PORT_FILE("state"), O_RDONLY), fd = open(PORT_FILE("state"), O_RDONLY);
	int at_offsets = open(PORT_FILE("phys_state"), O_RDONLY | O_CLOEXEC);
	FILE *file = MUST(fopen(PORT_FILE("state"), "r"));
	char line[32] = "";

	CHECK_TEXT(line_at(fd), "4: ACTIVE");
	CHECK_TEXT(fgets(line, sizeof(line), file), "4: ACTIVE\n");
	shell("ip link set near down");

	CHECK_EQ(read(fd, line, sizeof(line)), 0);
	CHECK_OK(lseek(fd, 0, SEEK_SET));
	CHECK_TEXT(line_at(fd), "1: DOWN");
	CHECK_TEXT(line_at(unread), "1: DOWN");
	rewind(file);
	CHECK_TEXT(fgets(line, sizeof(line), file), "1: DOWN\n");
	line[pread(at_offsets, line, sizeof(line) - 1, 0)] = '\0';
	CHECK_TEXT(line, "3: Disabled\n");
	CHECK_EQ(fcntl(at_offsets, F_GETFD), FD_CLOEXEC);
	CHECK_EQ(fcntl(fd, F_GETFD), 0);
}

TEST(the_port_follows_a_fault)
{
	struct ibv_context *context = open_on_veth();
	shell("ferrule fault port-down %d", getpid());
	EXPECT_EVENT(context, IBV_EVENT_PORT_ERR);
	CHECK_TEXT(line_of(PORT_FILE("state")), "1: DOWN");
}

TEST(a_renamed_interface_leaves_the_same_device)
{
	struct ibv_context *context = open_on_veth();
	shell("ip link set near down && ip link set near name other && ip link set other up");

	CHECK_TEXT(line_of(DEVICE "/parent"), "other");
	CHECK_TEXT(line_of(PORT_FILE("gid_attrs/ndevs/0")), "other");
	CHECK(access(CLASS "/ferrule0/device/net/near", F_OK) < 0);
	CHECK_OK(faccessat(AT_FDCWD, CLASS "/ferrule0/device/net/other", F_OK, AT_SYMLINK_NOFOLLOW));
	CHECK(MUST(ibv_get_device_list(NULL))[0] == context->device);
}
