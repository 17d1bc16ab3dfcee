//! The installed pages of the Ultra Ethernet verbs, as `man` shows them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::harness::{Host, Link, checkout, prefix, scratch_dir};

const OVERVIEW: &str = "ferrule-ultra-ethernet";

fn is_name_part(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter| !is_name_part(letter))
}

fn header() -> String {
    fs::read_to_string(prefix().join("include/ferrule/ferrule/ultra_ethernet.h")).unwrap()
}

/// Each is declared or defined from the start of a line.
fn functions(header: &str) -> BTreeSet<&str> {
    let lines = header.lines().filter(|line| line.starts_with(|it: char| it.is_ascii_lowercase()));
    lines.filter_map(|line| names(line.split_once('(')?.0).last()).collect()
}

fn man(host: &Host, prefix: &Path, section: &str, name: &str) -> String {
    let man = host.command("man --warnings --manpath").arg(prefix.join("share/man"));
    let finished = man.args([section, name]).env("MANWIDTH", "80").env("LC_ALL", "C.UTF-8").run();
    assert_eq!(finished.stderr, "");
    finished.stdout
}

fn section(page: &str, heading: &str) -> String {
    let lines = page.lines().skip_while(|&line| line != heading).skip(1);
    let body = lines.take_while(|line| line.is_empty() || line.starts_with(' '));
    let text: String = body.flat_map(|line| [line, "\n"]).collect();
    assert!(!text.trim().is_empty(), "no {heading} in\n{page}");
    text
}

/// For a prefix that a package has made.
pub fn are_in(prefix: &Path) {
    let host = Host::new(Link::Auto);
    assert!(man(&host, prefix, "3", "ibv_import_job").contains("UET_JOB_FD"));
    assert!(man(&host, prefix, "7", OVERVIEW).contains("IBV_QPT_RU"));
}

#[test]
fn each_new_function_has_a_page_whose_code_compiles() {
    let (host, header, dir) = (Host::new(Link::Auto), header(), scratch_dir());
    let functions = functions(&header);
    assert!(functions.contains("ibv_alloc_job") && functions.contains("ibv_wr_set_job_key"));
    // So none hides a page of libibverbs.
    let files = fs::read_dir(prefix().join("share/man/man3")).unwrap();
    let files = BTreeSet::from_iter(files.map(|file| file.unwrap().file_name()));
    assert_eq!(files, functions.iter().map(|name| format!("{name}.3").into()).collect());

    let mut pages = BTreeSet::from([man(&host, prefix(), "7", OVERVIEW)]);
    for name in functions {
        let page = man(&host, prefix(), "3", name);
        assert!(section(&page, "SYNOPSIS").contains(&format!("{name}(")), "{name} in\n{page}");
        for heading in ["DESCRIPTION", "RETURN VALUE", "ERRORS"] {
            section(&page, heading);
        }
        pages.insert(page);
    }

    // A prototype that differs from the header's is an error.
    let source = |(number, page): (usize, &String)| {
        let path = dir.path().join(format!("{number}.c"));
        fs::write(&path, section(page, "SYNOPSIS") + &section(page, "EXAMPLES")).unwrap();
        path
    };
    let compile = r#"cc -Wall -Wextra -Werror -shared -fPIC -Wl,--no-undefined -o "$0" "$@" \
        $(pkg-config --cflags --libs ferrule)"#;
    (host.command("sh -c").arg(compile).arg(dir.path().join("examples.so")))
        .args(pages.iter().enumerate().map(source))
        .env("PKG_CONFIG_PATH", prefix().join("lib/pkgconfig"))
        .run();
}

#[test]
fn each_new_constant_and_member_is_on_a_page() {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let overview = read(&prefix().join(format!("share/man/man7/{OVERVIEW}.7")));
    let files = fs::read_dir(prefix().join("share/man/man3")).unwrap();
    let all: String = files.map(|file| read(&file.unwrap().path())).collect();
    let additions = read(&checkout().join("include/ultra_ethernet.in"));
    for (source, pages) in [(additions, overview.clone()), (header(), all + &overview)] {
        let pages = pages.replace("\\fB", " ").replace("\\fI", " ");
        let known = BTreeSet::from_iter(names(&pages));
        // The stock CVLAN flag only marks the place of an addition.
        let constants = names(&source).filter(|it| it.starts_with("IBV_") && !it.contains("CVLAN"));
        let members = source.lines().filter(|line| line.starts_with('\t'));
        let members = members.filter_map(|line| line.split_once(';').map(|(member, _)| member));
        let members = members.filter(|it| !it.contains(')') && !it.contains('}'));
        for name in constants.chain(members.filter_map(|member| names(member).last())) {
            assert!(known.contains(name), "no page has {name}");
        }
    }
}
