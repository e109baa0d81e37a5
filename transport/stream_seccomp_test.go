//go:build linux

package transport_test

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

// fallible lists the system calls that set up a connection, and that the Go runtime can do without.
var fallible = []uint32{
	unix.SYS_SOCKET, unix.SYS_BIND, unix.SYS_LISTEN, unix.SYS_CONNECT, unix.SYS_ACCEPT4, unix.SYS_SENDMSG, unix.SYS_RECVMSG,
	unix.SYS_RECVFROM, unix.SYS_MEMFD_CREATE, unix.SYS_FTRUNCATE, unix.SYS_FSTAT, unix.SYS_FSTATFS, unix.SYS_EPOLL_CREATE1,
	unix.SYS_EVENTFD2,
}

// deferToParent makes the fallible calls of this process, shared mappings and additions to an
// epoll set wait for a verdict, which is given on the descriptor that it returns.
func deferToParent() (int, error) {
	const numberAt, argumentsAt = 0, 16 // in struct seccomp_data
	load := func(at uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: at}
	}
	skipUnless := func(test uint16, k uint32, count uint8) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_JMP | test, K: k, Jf: count}
	}
	ask := unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_USER_NOTIF}
	filter := []unix.SockFilter{
		load(numberAt), skipUnless(unix.BPF_JEQ, unix.SYS_MMAP, 3), load(argumentsAt + 3*8), skipUnless(unix.BPF_JSET, unix.MAP_SHARED, 1), ask,
		load(numberAt), skipUnless(unix.BPF_JEQ, unix.SYS_EPOLL_CTL, 3), load(argumentsAt + 8), skipUnless(unix.BPF_JEQ, unix.EPOLL_CTL_ADD, 1), ask,
		load(numberAt),
	}
	for _, number := range fallible {
		filter = append(filter, skipUnless(unix.BPF_JEQ, number, 1), ask)
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// fallibleRole prints the descriptor for verdicts, and then the outcome of one connection for each
// line of input. At the end it checks for leaks.
var fallibleRole = proctest.Register("stream-fallible", func([]string) error {
	if outcome := liveOneConnection(shmLink, "127.0.0.1:0"); outcome != st.SHM && outcome != st.TCP { // package net probes the host once
		return errors.New(outcome)
	}
	before, err := leaktest.Take()
	if err != nil {
		return err
	}
	runtime.LockOSThread() // the filter needs the thread that gave up its privileges
	fd, err := deferToParent()
	if err != nil {
		fmt.Println(err)
		return nil
	}
	fmt.Println(fd)
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		fmt.Printf("%q\n", liveOneConnection(shmLink, "127.0.0.1:0"))
	}
	_ = unix.Close(fd) // the parent has its own
	return before.Settle(leaktest.Patience)
})

// judge gives verdicts until the process has ended.
func judge(fd int, in *injector) error {
	for {
		state := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		if _, err := unix.Poll(state, -1); err != nil {
			continue
		}
		if state[0].Revents&unix.POLLIN == 0 {
			return unix.Close(fd)
		}
		var request struct { // struct seccomp_notif
			id uint64
			_  [72]byte
		}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&request))); errno != 0 {
			continue // a signal has interrupted the call, which will ask again
		}
		verdict := struct { // struct seccomp_notif_resp
			id, value uint64
			errno     int32
			flags     uint32
		}{id: request.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		if in.fails() {
			verdict.errno, verdict.flags = -int32(unix.ENOMEM), 0
		}
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&verdict)))
	}
}

func TestStreamFailEachSystemCall(t *testing.T) {
	// The collector would close what the code under test has forgotten.
	p := proctest.Start(t, fallibleRole.Cmd().WithEnv("GOGC=off"))
	line := p.Line()
	theirs, err := strconv.Atoi(line)
	if err != nil {
		t.Skipf("needs seccomp notifications, which a container may forbid: %s", line)
	}
	process, err := unix.PidfdOpen(p.Pid(), 0)
	st.Must(t, err)
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, theirs, 0)
	if errors.Is(err, unix.EPERM) {
		t.Skip("needs pidfd_getfd; give a container CAP_SYS_PTRACE")
	}
	st.Must(t, err)

	in := new(injector)
	in.disarm()
	judging := st.Go(func() error { return judge(fd, in) })
	failEachCall(t, in, st.SHM, true, func() string {
		p.Send("")
		outcome, err := strconv.Unquote(p.Line())
		st.Must(t, err)
		return outcome
	})
	p.CloseStdin()
	p.Success()
	st.Must(t, judging.Wait(t))
}
