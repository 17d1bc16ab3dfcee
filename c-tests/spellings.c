/* The device is found however a program spells the way to it. These cases need one on loopback. */
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/endpoint.h"
#include "support/sysfs.h"

#define ACTIVE "4: ACTIVE"

TEST(slashes_and_dots)
{
	static const char *const paths[] = {
		"//sys//class/infiniband//ferrule0/ports/1/state",
		"/sys/./class/net/../infiniband/ferrule0/./ports/1/gids/../state",
		"/dev/../sys/devices/virtual/infiniband/ferrule0/ports/1/state",
		"/dev/infiniband/../../sys/class/infiniband/ferrule0/ports/1/state",
		/* Each ".." leaves the folder that the link before it leads to. */
		"/sys/class/infiniband/ferrule0/../../infiniband/ferrule0/ports/1/state",
		"/sys/class/net/lo/../../infiniband/ferrule0/ports/1/state",
		"/sys/class/infiniband/ferrule0/subsystem/ferrule0/ports/1/state",
	};
	FOR_EACH(path, paths)
		CHECK_TEXT(line_of(*path), ACTIVE);
	CHECK_TEXT(line_of(CLASS "/../net/lo/ifindex"), "1");
	CHECK_TEXT(line_of(CLASS "/ferrule0/device/net/lo/ifindex"), "1");

	CHECK(access(CLASS "/absent/../ferrule0", F_OK) < 0 && errno == ENOENT);
	CHECK(access(CLASS "/ferrule0/node_type/", F_OK) < 0 && errno == ENOTDIR);
	CHECK(access("/sys/class/infiniband_other", F_OK) < 0 && errno == ENOENT);
	CHECK_OK(access("/usr/include/../include/infiniband/verbs.h", R_OK));
}

TEST(relative_paths)
{
	int class = open("/sys/class", O_RDONLY);
	int device = openat(class, "infiniband/ferrule0", O_RDONLY | O_DIRECTORY);
	CHECK_TEXT(line_in(device, "ports/1/state"), ACTIVE);
	CHECK_TEXT(line_in(device, "../../net/lo/ifindex"), "1");

	char exact[sizeof(DEVICE "/ports")];
	CHECK_OK(chdir("/sys"));
	CHECK_OK(chdir("class/infiniband/ferrule0/ports"));
	CHECK_TEXT(getcwd(exact, sizeof(exact)), DEVICE "/ports");
	CHECK_REFUSED(getcwd(exact, sizeof(exact) - 1), ERANGE);
	CHECK_TEXT(line_of("1/state"), ACTIVE);
	CHECK_OK(fchdir(device));
	CHECK_TEXT(get_current_dir_name(), DEVICE);
	CHECK_OK(chdir("../.."));
	CHECK_TEXT(getcwd(NULL, 0), "/sys/devices/virtual");
	CHECK_TEXT(line_of("net/lo/ifindex"), "1");
}

TEST(it_is_a_virtual_device)
{
	char path[PATH_MAX] = "";
	CHECK(readlink(CLASS "/ferrule0", path, sizeof(path) - 1) > 0);
	CHECK_TEXT(path, "../../devices/virtual/infiniband/ferrule0");
	CHECK_TEXT(realpath(device_open(0)->device->ibdev_path, path), DEVICE);
	CHECK_TEXT(realpath(CLASS "/ferrule0/subsystem", NULL), CLASS);
	CHECK_TEXT(canonicalize_file_name(DEVICE "/device/net/lo"), "/sys/devices/virtual/net/lo");
	CHECK_TEXT(realpath("/sys/class/infiniband_verbs/uverbs0", NULL),
		   "/sys/devices/virtual/infiniband_verbs/uverbs0");
}

static const char *only_match(const char *pattern, int flags)
{
	glob_t found;
	note("%s", pattern);
	CHECK_OK(glob(pattern, flags, NULL, &found));
	CHECK_EQ(found.gl_pathc, 1);
	CHECK_EQ(found.gl_flags & GLOB_ALTDIRFUNC, 0);
	return found.gl_pathv[0];
}

TEST(patterns)
{
	CHECK_TEXT(only_match(CLASS "/*", GLOB_MARK), CLASS "/ferrule0/");
	CHECK_TEXT(only_match("/dev/infiniband/uverbs*", 0), "/dev/infiniband/uverbs0");
	CHECK_TEXT(only_match("/sys/cl*/infin*d/*/ports/?/state", 0), PORT_FILE("state"));
	CHECK_TEXT(only_match(PORT_FILE("rate"), 0), PORT_FILE("rate"));
	CHECK_EQ(glob(CLASS "/mlx*", 0, NULL, &(glob_t){ 0 }), GLOB_NOMATCH);
}

static int is_ours(const struct dirent *entry)
{
	return strncmp(entry->d_name, "infiniband", strlen("infiniband")) == 0;
}

static int count_ours(DIR *folder)
{
	int count = 0;
	errno = 0;
	for (struct dirent *entry; (entry = readdir(folder));)
		count += is_ours(entry) && entry->d_type == DT_DIR;
	CHECK_EQ(errno, 0);
	return count;
}

TEST(the_folders_above_list_it)
{
	DIR *class = MUST(opendir("/sys/class"));
	CHECK_EQ(count_ours(class), 2);
	CHECK_EQ(count_ours(class), 0);
	rewinddir(class);
	CHECK_EQ(count_ours(class), 2);
	CHECK_EQ(count_ours(MUST(fdopendir(open("/sys/devices/virtual", O_RDONLY)))), 2);
	CHECK_EQ(count_ours(MUST(opendir("/sys"))), 0);
	for (int round = 0; round < 200; round++) {
		DIR *dev = MUST(opendir("/dev"));
		CHECK_EQ(count_ours(dev), 1);
		CHECK_OK(closedir(dev));
	}

	struct dirent **entries;
	CHECK_EQ(scandir("/sys/class", &entries, is_ours, alphasort), 2);
	CHECK_TEXT(entries[0]->d_name, "infiniband");
	CHECK_TEXT(entries[1]->d_name, "infiniband_verbs");
}

static const char *wanted;
static int wanted_level;

static int find_wanted(const char *path, const struct stat *status, int type, struct FTW *place)
{
	if (strcmp(path, wanted) != 0)
		return 0;
	CHECK(type == FTW_F && S_ISREG(status->st_mode));
	CHECK_TEXT(line_of(path), ACTIVE);
	if (place) {
		CHECK_TEXT(path + place->base, "state");
		CHECK_EQ(place->level, wanted_level);
	}
	return 7;
}

static int find_wanted_anywhere(const char *path, const struct stat *status, int type)
{
	return find_wanted(path, status, type, NULL);
}

TEST(walks)
{
	wanted = DEVICE "/ports/1/state", wanted_level = 5;
	CHECK_EQ(nftw("/sys/devices/virtual", find_wanted, 8, FTW_PHYS), 7);
	CHECK_EQ(nftw("/sys/devices/virtual/", find_wanted, 8, FTW_PHYS | FTW_DEPTH), 7);
	wanted = PORT_FILE("state"), wanted_level = 2;
	CHECK_EQ(nftw(CLASS "/ferrule0/ports", find_wanted, 8, FTW_CHDIR), 7);
	CHECK_EQ(ftw(CLASS "/ferrule0/ports/", find_wanted_anywhere, 8), 7);

	FTS *walk = MUST(fts_open((char *[]){ DEVICE, NULL }, FTS_PHYSICAL, NULL));
	FTSENT *entry;
	do
		entry = MUST(fts_read(walk));
	while (strcmp(entry->fts_name, "state") != 0);
	CHECK_TEXT(line_of(entry->fts_accpath), ACTIVE);
}

/* Today's headers no longer declare them. */
TEST(the_calls_of_glibc_2_28)
{
	int (*xstat)(int, const char *, struct stat *) = MUST(dlsym(RTLD_DEFAULT, "__xstat"));
	int (*lxstat)(int, const char *, struct stat *) = MUST(dlsym(RTLD_DEFAULT, "__lxstat64"));
	int (*fxstatat)(int, int, const char *, struct stat *, int) =
		MUST(dlsym(RTLD_DEFAULT, "__fxstatat"));
	struct stat status;

	CHECK(xstat(0, CLASS "/ferrule0", &status) == 0 && S_ISDIR(status.st_mode));
	CHECK(lxstat(0, CLASS "/ferrule0", &status) == 0 && S_ISLNK(status.st_mode));
	CHECK_OK(fxstatat(0, open("/dev", O_RDONLY), "infiniband/uverbs0", &status, 0));
	CHECK(S_ISCHR(status.st_mode));
}

TEST(streams)
{
	char line[32];
	FILE *file = MUST(fopen(PORT_FILE("state"), "re"));
	CHECK_TEXT(fgets(line, sizeof(line), file), ACTIVE "\n");
	CHECK_EQ(fcntl(fileno(file), F_GETFD), FD_CLOEXEC);
	MUST(freopen(PORT_FILE("phys_state"), "r", file));
	CHECK_TEXT(fgets(line, sizeof(line), file), "5: LinkUp\n");
}

TEST(nothing_can_be_written)
{
	CHECK_REFUSED(fopen(PORT_FILE("state"), "w"), EACCES);
	CHECK(open(DEVICE "/node_desc", O_WRONLY | O_TRUNC) < 0 && errno == EACCES);
	CHECK(open(DEVICE "/new", O_CREAT | O_RDONLY, 0600) < 0 && errno == EACCES);
	CHECK_TEXT(line_of(DEVICE "/node_desc"), "Ferrule");
}

/* The number of a live file may go to another file without passing a hook. */
TEST(a_reused_number_is_left_alone)
{
	FILE *file = MUST(fopen(PORT_FILE("state"), "r"));
	int number = fileno(file);
	CHECK_OK(fclose(file));
	CHECK_EQ(open("/sys/class/net/lo/ifindex", O_RDONLY), number);
	CHECK_TEXT(line_at(number), "1");
}
