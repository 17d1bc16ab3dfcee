/* The hooks of paths change nothing for other files. These cases pass without Ferrule too. */
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/sysfs.h"

static char scratch[] = "/tmp/infiniband-XXXXXX";

static void remove_scratch(void)
{
	shell("rm -r %s", scratch);
}

static void enter_scratch(void)
{
	CHECK_OK(chdir(MUST(mkdtemp(scratch))));
	CHECK_OK(atexit(remove_scratch));
	CHECK_OK(mkdir("infiniband", 0700));
	CHECK_OK(close(creat("infiniband/verbs.h", 0600)));
	CHECK_OK(symlink("absent", "dangling"));
}

static int skip_all(const char *path, const struct stat *status, int type, struct FTW *place)
{
	(void)path, (void)status;
	CHECK(type == FTW_D && place->level == 0);
	return FTW_SKIP_SUBTREE;
}

TEST(a_walk_can_skip_a_folder)
{
	CHECK_OK(nftw("/usr", skip_all, 8, FTW_ACTIONRETVAL));
	CHECK_OK(nftw64("/dev", (void *)skip_all, 8, FTW_ACTIONRETVAL));
}

TEST(a_pattern_matches_a_dangling_link)
{
	enter_scratch();
	CHECK_OK(glob("dangling", 0, NULL, &(glob_t){ 0 }));
	CHECK_OK(glob64("dangling", 0, NULL, &(glob64_t){ 0 }));
}

static int find_nothing(const char *path, struct stat *status)
{
	(void)path, (void)status;
	return errno = ENOENT, -1;
}

TEST(a_program_may_bring_its_own_file_system)
{
	glob_t found = { .gl_stat = find_nothing, .gl_lstat = find_nothing };

	enter_scratch();
	CHECK_OK(glob("infiniband/verbs.h", 0, NULL, &found));
	CHECK_EQ(glob("infiniband/verbs.h", GLOB_ALTDIRFUNC, NULL, &found), GLOB_NOMATCH);
	/* As make does. */
	found.gl_stat = stat, found.gl_lstat = lstat;
	CHECK_OK(glob("dangling", GLOB_ALTDIRFUNC, NULL, &found));
}

TEST(realpath_allocates)
{
	CHECK_TEXT(MUST(realpath("/usr/include/infiniband/..", NULL)), "/usr/include");
}

static const char *path_to_open;

static void open_the_path(int signal)
{
	(void)signal;
	close(open(path_to_open, O_RDONLY));
}

static size_t stack_to_open(const char *path)
{
	static char stack[128 * 1024];
	struct sigaction action = { .sa_handler = open_the_path, .sa_flags = SA_ONSTACK };

	path_to_open = path;
	memset(stack, 'u', sizeof(stack));
	CHECK_OK(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL));
	CHECK_OK(sigaction(SIGUSR1, &action, NULL));
	CHECK_OK(raise(SIGUSR1));
	return sizeof(stack) - strspn(stack, "u");
}

/* A crash handler may have 8 KiB, of which the kernel takes up to half. */
TEST(a_signal_stack_is_enough)
{
	static const char *const paths[] = { "/usr/include/infiniband/verbs.h",
					     "infiniband/verbs.h", "infiniband/loop/file" };
	enter_scratch();
	CHECK_OK(symlink("loop", "infiniband/loop"));
	/* The first calls pass through the loader. */
	stack_to_open("/");
	FOR_EACH(path, paths) {
		note("%s takes %zu bytes", *path, stack_to_open(*path));
		CHECK(stack_to_open(*path) <= stack_to_open("/") + 2560);
	}
}
