//! What each supported system call does to the program's memory.

use core::fmt;

use Effect::*;
use Len::*;

/// The size of a buffer. Fields that are a `u8` name an argument by its position.
#[derive(Clone, Copy)]
pub enum Len {
    Bytes(u16),
    /// That many elements of this size.
    Count(u8, u16),
    /// Room for that many elements of this size, of which the result says how many were written.
    Returned(u8, u16),
    /// A 32-bit count of bytes.
    Int(u8),
    /// One bit for each descriptor, in whole words.
    Bits(u8),
    /// One byte for each page.
    Pages(u8),
    /// The 32-bit length that the argument points to, which the kernel updates.
    Pointed(u8),
    /// The size in an `ioctl` request.
    Encoded(u8),
}

/// What the kernel does with the memory that one argument points to, unless it is null.
#[derive(Clone, Copy)]
pub enum Effect {
    Reads(u8, Len),
    /// Writes all of it on success.
    Writes(u8, Len),
    /// As `Writes`, for bytes that may be a secret.
    Delivers(u8, Len),
    /// Reads it, writes only some of it, or keeps its address: it is unmasked in place.
    Updates(u8, Len),
    Path(u8),
    /// Reads a null-terminated array of strings.
    Strings(u8),
    /// Reads one pointer and length, and the bytes that they name.
    Pieces(u8),
    /// Reads the pieces of an `iovec` array, whose length is the next argument.
    Gathers(u8),
    Scatters(u8),
    Sends(u8),
    Receives(u8),
    SendsBatch(u8),
    ReceivesBatch(u8),
    /// Reads a `sock_fprog` and its instructions.
    Filter(u8),
}

impl Effect {
    pub fn argument(&self) -> usize {
        let (Reads(index, _)
        | Writes(index, _)
        | Delivers(index, _)
        | Updates(index, _)
        | Path(index)
        | Strings(index)
        | Pieces(index)
        | Gathers(index)
        | Scatters(index)
        | Sends(index)
        | Receives(index)
        | SendsBatch(index)
        | ReceivesBatch(index)
        | Filter(index)) = *self;
        index.into()
    }
}

pub struct Row {
    number: u16,
    pub arguments: u8,
    pub effects: &'static [Effect],
}

/// Calls from this number on are newer than the table.
pub const FIRST_UNKNOWN: u64 = 451;

pub fn row(number: u64) -> Option<&'static Row> {
    ROWS.binary_search_by_key(&number, |row| row.number.into()).ok().map(|index| &ROWS[index])
}

/// Prints an unsupported call.
pub struct Name(pub u64);

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut calls = UNSUPPORTED.split(' ').filter_map(|call| call.split_once(':'));
        match calls.find(|(number, _)| number.parse() == Ok(self.0)) {
            Some((_, name)) => out.write_str(name),
            None => write!(out, "number {}", self.0),
        }
    }
}

const UNSUPPORTED: &str = "66:semctl 68:msgget 69:msgsnd 70:msgrcv 71:msgctl 101:ptrace 103:syslog 134:uselib 136:ustat 139:sysfs \
    153:vhangup 154:modify_ldt 155:pivot_root 156:_sysctl 159:adjtimex 163:acct 164:settimeofday 165:mount \
    166:umount2 167:swapon 168:swapoff 169:reboot 171:setdomainname 172:iopl 173:ioperm 174:create_module \
    175:init_module 176:delete_module 177:get_kernel_syms 178:query_module 179:quotactl 180:nfsservctl \
    181:getpmsg 182:putpmsg 183:afs_syscall 184:tuxcall 185:security 205:set_thread_area 206:io_setup \
    207:io_destroy 208:io_getevents 209:io_submit 210:io_cancel 211:get_thread_area 212:lookup_dcookie \
    214:epoll_ctl_old 215:epoll_wait_old 216:remap_file_pages 236:vserver 237:mbind 238:set_mempolicy \
    239:get_mempolicy 244:mq_notify 246:kexec_load 248:add_key 249:request_key 250:keyctl 256:migrate_pages \
    274:get_robust_list 278:vmsplice 279:move_pages 298:perf_event_open 300:fanotify_init 301:fanotify_mark \
    303:name_to_handle_at 304:open_by_handle_at 305:clock_adjtime 310:process_vm_readv 311:process_vm_writev \
    312:kcmp 313:finit_module 317:seccomp 320:kexec_file_load 321:bpf 323:userfaultfd 330:pkey_alloc \
    331:pkey_free 333:io_pgetevents 425:io_uring_setup 426:io_uring_enter 427:io_uring_register \
    428:open_tree 429:move_mount 430:fsopen 431:fsconfig 432:fsmount 433:fspick 440:process_madvise \
    442:mount_setattr 443:quotactl_fd 447:memfd_secret 448:process_mrelease 449:futex_waitv \
    450:set_mempolicy_home_node";

const fn call(number: u16, arguments: u8, effects: &'static [Effect]) -> Row {
    Row { number, arguments, effects }
}

/// In order of their numbers. The calls that `dispatch` serves itself list no effects.
#[rustfmt::skip]
static ROWS: &[Row] = &[
    call(0, 3, &[Delivers(1, Returned(2, 1))]), // read
    call(1, 3, &[Reads(1, Count(2, 1))]), // write
    call(2, 3, &[Path(0)]), // open
    call(3, 1, &[]), // close
    call(4, 2, &[Path(0), Writes(1, Bytes(144))]), // stat
    call(5, 2, &[Writes(1, Bytes(144))]), // fstat
    call(6, 2, &[Path(0), Writes(1, Bytes(144))]), // lstat
    call(7, 3, &[Updates(0, Count(1, 8))]), // poll
    call(8, 3, &[]), // lseek
    call(9, 6, &[]), // mmap
    call(10, 3, &[]), // mprotect
    call(11, 2, &[]), // munmap
    call(12, 1, &[]), // brk
    call(13, 4, &[]), // rt_sigaction
    call(14, 4, &[]), // rt_sigprocmask
    call(15, 0, &[]), // rt_sigreturn
    call(16, 3, &[]), // ioctl
    call(17, 4, &[Delivers(1, Returned(2, 1))]), // pread64
    call(18, 4, &[Reads(1, Count(2, 1))]), // pwrite64
    call(19, 3, &[Scatters(1)]), // readv
    call(20, 3, &[Gathers(1)]), // writev
    call(21, 2, &[Path(0)]), // access
    call(22, 1, &[Writes(0, Bytes(8))]), // pipe
    call(23, 5, &[Updates(1, Bits(0)), Updates(2, Bits(0)), Updates(3, Bits(0)), Updates(4, Bytes(16))]), // select
    call(24, 0, &[]), // sched_yield
    call(25, 5, &[]), // mremap
    call(26, 3, &[]), // msync
    call(27, 3, &[Writes(2, Pages(1))]), // mincore
    call(28, 3, &[]), // madvise
    call(29, 3, &[]), // shmget
    call(30, 3, &[]), // shmat
    call(31, 3, &[Updates(2, Bytes(112))]), // shmctl
    call(32, 1, &[]), // dup
    call(33, 2, &[]), // dup2
    call(34, 0, &[]), // pause
    call(35, 2, &[Reads(0, Bytes(16)), Updates(1, Bytes(16))]), // nanosleep
    call(36, 2, &[Writes(1, Bytes(32))]), // getitimer
    call(37, 1, &[]), // alarm
    call(38, 3, &[Reads(1, Bytes(32)), Writes(2, Bytes(32))]), // setitimer
    call(39, 0, &[]), // getpid
    call(40, 4, &[Updates(2, Bytes(8))]), // sendfile
    call(41, 3, &[]), // socket
    call(42, 3, &[Reads(1, Int(2))]), // connect
    call(43, 3, &[Writes(1, Pointed(2)), Updates(2, Bytes(4))]), // accept
    call(44, 6, &[Reads(1, Count(2, 1)), Reads(4, Int(5))]), // sendto
    call(45, 6, &[Delivers(1, Returned(2, 1)), Writes(4, Pointed(5)), Updates(5, Bytes(4))]), // recvfrom
    call(46, 3, &[Sends(1)]), // sendmsg
    call(47, 3, &[Receives(1)]), // recvmsg
    call(48, 2, &[]), // shutdown
    call(49, 3, &[Reads(1, Int(2))]), // bind
    call(50, 2, &[]), // listen
    call(51, 3, &[Writes(1, Pointed(2)), Updates(2, Bytes(4))]), // getsockname
    call(52, 3, &[Writes(1, Pointed(2)), Updates(2, Bytes(4))]), // getpeername
    call(53, 4, &[Writes(3, Bytes(8))]), // socketpair
    call(54, 5, &[]), // setsockopt
    call(55, 5, &[Updates(3, Pointed(4)), Updates(4, Bytes(4))]), // getsockopt
    call(56, 5, &[]), // clone
    call(57, 0, &[]), // fork
    call(58, 0, &[]), // vfork
    call(59, 3, &[Path(0), Strings(1), Strings(2)]), // execve
    call(60, 1, &[]), // exit
    call(61, 4, &[Updates(1, Bytes(4)), Updates(3, Bytes(144))]), // wait4
    call(62, 2, &[]), // kill
    call(63, 1, &[Writes(0, Bytes(390))]), // uname
    call(64, 3, &[]), // semget
    call(65, 3, &[Reads(1, Count(2, 6))]), // semop
    call(67, 1, &[]), // shmdt
    call(72, 3, &[]), // fcntl
    call(73, 2, &[]), // flock
    call(74, 1, &[]), // fsync
    call(75, 1, &[]), // fdatasync
    call(76, 2, &[Path(0)]), // truncate
    call(77, 2, &[]), // ftruncate
    call(78, 3, &[Updates(1, Int(2))]), // getdents
    call(79, 2, &[Writes(0, Returned(1, 1))]), // getcwd
    call(80, 1, &[Path(0)]), // chdir
    call(81, 1, &[]), // fchdir
    call(82, 2, &[Path(0), Path(1)]), // rename
    call(83, 2, &[Path(0)]), // mkdir
    call(84, 1, &[Path(0)]), // rmdir
    call(85, 2, &[Path(0)]), // creat
    call(86, 2, &[Path(0), Path(1)]), // link
    call(87, 1, &[Path(0)]), // unlink
    call(88, 2, &[Path(0), Path(1)]), // symlink
    call(89, 3, &[Path(0), Writes(1, Returned(2, 1))]), // readlink
    call(90, 2, &[Path(0)]), // chmod
    call(91, 2, &[]), // fchmod
    call(92, 3, &[Path(0)]), // chown
    call(93, 3, &[]), // fchown
    call(94, 3, &[Path(0)]), // lchown
    call(95, 1, &[]), // umask
    call(96, 2, &[Writes(0, Bytes(16)), Writes(1, Bytes(8))]), // gettimeofday
    call(97, 2, &[Writes(1, Bytes(16))]), // getrlimit
    call(98, 2, &[Writes(1, Bytes(144))]), // getrusage
    call(99, 1, &[Writes(0, Bytes(112))]), // sysinfo
    call(100, 1, &[Writes(0, Bytes(32))]), // times
    call(102, 0, &[]), // getuid
    call(104, 0, &[]), // getgid
    call(105, 1, &[]), // setuid
    call(106, 1, &[]), // setgid
    call(107, 0, &[]), // geteuid
    call(108, 0, &[]), // getegid
    call(109, 2, &[]), // setpgid
    call(110, 0, &[]), // getppid
    call(111, 0, &[]), // getpgrp
    call(112, 0, &[]), // setsid
    call(113, 2, &[]), // setreuid
    call(114, 2, &[]), // setregid
    call(115, 2, &[Writes(1, Returned(0, 4))]), // getgroups
    call(116, 2, &[Reads(1, Count(0, 4))]), // setgroups
    call(117, 3, &[]), // setresuid
    call(118, 3, &[Writes(0, Bytes(4)), Writes(1, Bytes(4)), Writes(2, Bytes(4))]), // getresuid
    call(119, 3, &[]), // setresgid
    call(120, 3, &[Writes(0, Bytes(4)), Writes(1, Bytes(4)), Writes(2, Bytes(4))]), // getresgid
    call(121, 1, &[]), // getpgid
    call(122, 1, &[]), // setfsuid
    call(123, 1, &[]), // setfsgid
    call(124, 1, &[]), // getsid
    call(125, 2, &[Updates(0, Bytes(8)), Updates(1, Bytes(24))]), // capget
    call(126, 2, &[Updates(0, Bytes(8)), Updates(1, Bytes(24))]), // capset
    call(127, 2, &[Writes(0, Bytes(8))]), // rt_sigpending
    call(128, 4, &[Reads(0, Bytes(8)), Writes(1, Bytes(128)), Reads(2, Bytes(16))]), // rt_sigtimedwait
    call(129, 3, &[Reads(2, Bytes(128))]), // rt_sigqueueinfo
    call(130, 2, &[Reads(0, Bytes(8))]), // rt_sigsuspend
    call(131, 2, &[Reads(0, Bytes(24)), Writes(1, Bytes(24))]), // sigaltstack
    call(132, 2, &[Path(0), Reads(1, Bytes(16))]), // utime
    call(133, 3, &[Path(0)]), // mknod
    call(135, 1, &[]), // personality
    call(137, 2, &[Path(0), Writes(1, Bytes(120))]), // statfs
    call(138, 2, &[Writes(1, Bytes(120))]), // fstatfs
    call(140, 2, &[]), // getpriority
    call(141, 3, &[]), // setpriority
    call(142, 2, &[Reads(1, Bytes(4))]), // sched_setparam
    call(143, 2, &[Writes(1, Bytes(4))]), // sched_getparam
    call(144, 3, &[Reads(2, Bytes(4))]), // sched_setscheduler
    call(145, 1, &[]), // sched_getscheduler
    call(146, 1, &[]), // sched_get_priority_max
    call(147, 1, &[]), // sched_get_priority_min
    call(148, 2, &[Writes(1, Bytes(16))]), // sched_rr_get_interval
    call(149, 2, &[]), // mlock
    call(150, 2, &[]), // munlock
    call(151, 1, &[]), // mlockall
    call(152, 0, &[]), // munlockall
    call(157, 5, &[]), // prctl
    call(158, 2, &[]), // arch_prctl
    call(160, 2, &[Reads(1, Bytes(16))]), // setrlimit
    call(161, 1, &[Path(0)]), // chroot
    call(162, 0, &[]), // sync
    call(170, 2, &[Reads(0, Int(1))]), // sethostname
    call(186, 0, &[]), // gettid
    call(187, 3, &[]), // readahead
    call(188, 5, &[Path(0), Path(1), Reads(2, Count(3, 1))]), // setxattr
    call(189, 5, &[Path(0), Path(1), Reads(2, Count(3, 1))]), // lsetxattr
    call(190, 5, &[Path(1), Reads(2, Count(3, 1))]), // fsetxattr
    call(191, 4, &[Path(0), Path(1), Writes(2, Returned(3, 1))]), // getxattr
    call(192, 4, &[Path(0), Path(1), Writes(2, Returned(3, 1))]), // lgetxattr
    call(193, 4, &[Path(1), Writes(2, Returned(3, 1))]), // fgetxattr
    call(194, 3, &[Path(0), Writes(1, Returned(2, 1))]), // listxattr
    call(195, 3, &[Path(0), Writes(1, Returned(2, 1))]), // llistxattr
    call(196, 3, &[Writes(1, Returned(2, 1))]), // flistxattr
    call(197, 2, &[Path(0), Path(1)]), // removexattr
    call(198, 2, &[Path(0), Path(1)]), // lremovexattr
    call(199, 2, &[Path(1)]), // fremovexattr
    call(200, 2, &[]), // tkill
    call(201, 1, &[Writes(0, Bytes(8))]), // time
    call(202, 6, &[]), // futex
    call(203, 3, &[Reads(2, Int(1))]), // sched_setaffinity
    call(204, 3, &[Writes(2, Returned(1, 1))]), // sched_getaffinity
    call(213, 1, &[]), // epoll_create
    call(217, 3, &[Writes(1, Returned(2, 1))]), // getdents64
    call(218, 1, &[Updates(0, Bytes(4))]), // set_tid_address
    call(219, 0, &[]), // restart_syscall
    call(220, 4, &[Reads(1, Count(2, 6)), Reads(3, Bytes(16))]), // semtimedop
    call(221, 4, &[]), // fadvise64
    call(222, 3, &[Reads(1, Bytes(64)), Writes(2, Bytes(4))]), // timer_create
    call(223, 4, &[Reads(2, Bytes(32)), Writes(3, Bytes(32))]), // timer_settime
    call(224, 2, &[Writes(1, Bytes(32))]), // timer_gettime
    call(225, 1, &[]), // timer_getoverrun
    call(226, 1, &[]), // timer_delete
    call(227, 2, &[Reads(1, Bytes(16))]), // clock_settime
    call(228, 2, &[Writes(1, Bytes(16))]), // clock_gettime
    call(229, 2, &[Writes(1, Bytes(16))]), // clock_getres
    call(230, 4, &[Reads(2, Bytes(16)), Updates(3, Bytes(16))]), // clock_nanosleep
    call(231, 1, &[]), // exit_group
    call(232, 4, &[Writes(1, Returned(2, 12))]), // epoll_wait
    call(233, 4, &[Reads(3, Bytes(12))]), // epoll_ctl
    call(234, 3, &[]), // tgkill
    call(235, 2, &[Path(0), Reads(1, Bytes(32))]), // utimes
    call(240, 4, &[Path(0), Reads(3, Bytes(64))]), // mq_open
    call(241, 1, &[Path(0)]), // mq_unlink
    call(242, 5, &[Reads(1, Count(2, 1)), Reads(4, Bytes(16))]), // mq_timedsend
    call(243, 5, &[Delivers(1, Returned(2, 1)), Writes(3, Bytes(4)), Reads(4, Bytes(16))]), // mq_timedreceive
    call(245, 3, &[Reads(1, Bytes(64)), Writes(2, Bytes(64))]), // mq_getsetattr
    call(247, 5, &[Updates(2, Bytes(128)), Updates(4, Bytes(144))]), // waitid
    call(251, 3, &[]), // ioprio_set
    call(252, 2, &[]), // ioprio_get
    call(253, 0, &[]), // inotify_init
    call(254, 3, &[Path(1)]), // inotify_add_watch
    call(255, 2, &[]), // inotify_rm_watch
    call(257, 4, &[Path(1)]), // openat
    call(258, 3, &[Path(1)]), // mkdirat
    call(259, 4, &[Path(1)]), // mknodat
    call(260, 5, &[Path(1)]), // fchownat
    call(261, 3, &[Path(1), Reads(2, Bytes(32))]), // futimesat
    call(262, 4, &[Path(1), Writes(2, Bytes(144))]), // newfstatat
    call(263, 3, &[Path(1)]), // unlinkat
    call(264, 4, &[Path(1), Path(3)]), // renameat
    call(265, 5, &[Path(1), Path(3)]), // linkat
    call(266, 3, &[Path(0), Path(2)]), // symlinkat
    call(267, 4, &[Path(1), Writes(2, Returned(3, 1))]), // readlinkat
    call(268, 3, &[Path(1)]), // fchmodat
    call(269, 3, &[Path(1)]), // faccessat
    call(270, 6, &[Updates(1, Bits(0)), Updates(2, Bits(0)), Updates(3, Bits(0)), Updates(4, Bytes(16)), Pieces(5)]), // pselect6
    call(271, 5, &[Updates(0, Count(1, 8)), Updates(2, Bytes(16)), Reads(3, Bytes(8))]), // ppoll
    call(272, 1, &[]), // unshare
    call(273, 2, &[Updates(0, Bytes(24))]), // set_robust_list
    call(275, 6, &[Updates(1, Bytes(8)), Updates(3, Bytes(8))]), // splice
    call(276, 4, &[]), // tee
    call(277, 4, &[]), // sync_file_range
    call(280, 4, &[Path(1), Reads(2, Bytes(32))]), // utimensat
    call(281, 6, &[Writes(1, Returned(2, 12)), Reads(4, Bytes(8))]), // epoll_pwait
    call(282, 3, &[Reads(1, Bytes(8))]), // signalfd
    call(283, 2, &[]), // timerfd_create
    call(284, 1, &[]), // eventfd
    call(285, 4, &[]), // fallocate
    call(286, 4, &[Reads(2, Bytes(32)), Writes(3, Bytes(32))]), // timerfd_settime
    call(287, 2, &[Writes(1, Bytes(32))]), // timerfd_gettime
    call(288, 4, &[Writes(1, Pointed(2)), Updates(2, Bytes(4))]), // accept4
    call(289, 4, &[Reads(1, Bytes(8))]), // signalfd4
    call(290, 2, &[]), // eventfd2
    call(291, 1, &[]), // epoll_create1
    call(292, 3, &[]), // dup3
    call(293, 2, &[Writes(0, Bytes(8))]), // pipe2
    call(294, 1, &[]), // inotify_init1
    call(295, 5, &[Scatters(1)]), // preadv
    call(296, 5, &[Gathers(1)]), // pwritev
    call(297, 4, &[Reads(3, Bytes(128))]), // rt_tgsigqueueinfo
    call(299, 5, &[ReceivesBatch(1), Updates(4, Bytes(16))]), // recvmmsg
    call(302, 4, &[Reads(2, Bytes(16)), Writes(3, Bytes(16))]), // prlimit64
    call(306, 1, &[]), // syncfs
    call(307, 4, &[SendsBatch(1)]), // sendmmsg
    call(308, 2, &[]), // setns
    call(309, 3, &[Writes(0, Bytes(4)), Writes(1, Bytes(4))]), // getcpu
    call(314, 3, &[Updates(1, Bytes(56))]), // sched_setattr
    call(315, 4, &[Updates(1, Int(2))]), // sched_getattr
    call(316, 5, &[Path(1), Path(3)]), // renameat2
    call(318, 3, &[Delivers(0, Returned(1, 1))]), // getrandom
    call(319, 2, &[Path(0)]), // memfd_create
    call(322, 5, &[Path(1), Strings(2), Strings(3)]), // execveat
    call(324, 3, &[]), // membarrier
    call(325, 3, &[]), // mlock2
    call(326, 6, &[Updates(1, Bytes(8)), Updates(3, Bytes(8))]), // copy_file_range
    call(327, 6, &[Scatters(1)]), // preadv2
    call(328, 6, &[Gathers(1)]), // pwritev2
    call(329, 4, &[]), // pkey_mprotect
    call(332, 5, &[Path(1), Writes(4, Bytes(256))]), // statx
    call(334, 0, &[]), // rseq
    call(424, 4, &[Reads(2, Bytes(128))]), // pidfd_send_signal
    call(434, 2, &[]), // pidfd_open
    call(435, 0, &[]), // clone3
    call(436, 3, &[]), // close_range
    call(437, 4, &[Path(1), Reads(2, Count(3, 1))]), // openat2
    call(438, 3, &[]), // pidfd_getfd
    call(439, 4, &[Path(1)]), // faccessat2
    call(441, 6, &[Writes(1, Returned(2, 12)), Reads(3, Bytes(16)), Reads(4, Bytes(8))]), // epoll_pwait2
    call(444, 3, &[Reads(0, Count(1, 1))]), // landlock_create_ruleset
    call(445, 4, &[Reads(2, Bytes(16))]), // landlock_add_rule
    call(446, 2, &[]), // landlock_restrict_self
    call(452, 4, &[Path(1)]), // fchmodat2
];
