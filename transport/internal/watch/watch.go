//go:build linux

// Package watch tells when a socket has data or its peer has gone, for any
// number of sockets, with one goroutine and no reading from them.
package watch

import (
	"cmp"
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/shared"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

// watcher is an epoll set that itself waits in Go's network poller.
type watcher struct {
	fd   int
	file *os.File
	done chan struct{}

	mu     sync.Mutex
	lastID uint64 // ids are never reused, so a late event finds nothing
	calls  map[uint64]func(hungUp bool)
}

var sharedWatcher = shared.Resource[*watcher]{Open: newWatcher}

func newWatcher() (*watcher, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, reason.Syscall("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(reason.Syscall("fcntl", err), unix.Close(fd))
	}
	w := &watcher{fd: fd, file: os.NewFile(uintptr(fd), "watch"), done: make(chan struct{}), calls: map[uint64]func(hungUp bool){}}
	raw, err := w.file.SyscallConn()
	if err == nil {
		// NewFile keeps quiet if the poller has no room for the descriptor.
		err = w.file.SetDeadline(time.Time{})
	}
	if err != nil {
		return nil, errors.Join(reason.New(reason.Limit, "add an epoll set to the poller: %w (raise fs.epoll.max_user_watches)", err), w.file.Close())
	}
	go func() {
		defer close(w.done)
		_ = raw.Read(w.dispatch) // returns at Close
	}()
	return w, nil
}

func (w *watcher) Close() error {
	err := w.file.Close()
	<-w.done
	return err
}

func (w *watcher) dispatch(uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for {
		n, err := unix.EpollWait(w.fd, events[:], 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		for _, e := range events[:max(n, 0)] {
			if call := w.find(uint64(uint32(e.Pad))<<32 | uint64(uint32(e.Fd))); call != nil {
				call(e.Events&(unix.EPOLLRDHUP|unix.EPOLLHUP|unix.EPOLLERR) != 0)
			}
		}
		if n < len(events) {
			return false
		}
	}
}

func (w *watcher) find(id uint64) func(bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.calls[id]
}

// Events says what a watch reports. Each includes the socket's failure and its peer's close.
type Events uint32

// The events.
const (
	Hangup   Events = unix.EPOLLRDHUP | unix.EPOLLONESHOT // once
	Data     Events = Hangup | unix.EPOLLIN               // once, also for data that is there already
	EachData Events = unix.EPOLLRDHUP | unix.EPOLLIN | unix.EPOLLET
)

// A Watch is one socket being watched. A socket can have one at a time.
type Watch struct {
	watcher *watcher
	socket  syscall.RawConn
	id      uint64
	stop    sync.Once
}

// Start arranges for calls of f, which must not block. A call may race with Stop.
func Start(socket syscall.RawConn, e Events, f func(hungUp bool)) (*Watch, error) {
	w, err := sharedWatcher.Acquire()
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	w.lastID++
	watch := &Watch{watcher: w, socket: socket, id: w.lastID}
	w.calls[watch.id] = f
	w.mu.Unlock()

	if err := watch.control(unix.EPOLL_CTL_ADD, e); err != nil {
		watch.stop.Do(watch.forget)
		return nil, reason.Syscall("epoll_ctl", err)
	}
	return watch, nil
}

func (w *Watch) control(op int, e Events) (err error) {
	event := unix.EpollEvent{Events: uint32(e), Fd: int32(w.id), Pad: int32(w.id >> 32)}
	closed := w.socket.Control(func(fd uintptr) { err = unix.EpollCtl(w.watcher.fd, op, int(fd), &event) })
	return cmp.Or(closed, err)
}

// Change replaces the events. It must not run concurrently with Stop, or after it.
func (w *Watch) Change(e Events) { _ = w.control(unix.EPOLL_CTL_MOD, e) } // fails only for a closed socket

// Stop ends the watch. It does nothing to one that is nil or has been stopped.
func (w *Watch) Stop() {
	if w != nil {
		w.stop.Do(func() {
			_ = w.control(unix.EPOLL_CTL_DEL, 0) // the kernel has forgotten a closed socket already
			w.forget()
		})
	}
}

func (w *Watch) forget() {
	w.watcher.mu.Lock()
	delete(w.watcher.calls, w.id)
	w.watcher.mu.Unlock()
	sharedWatcher.Release()
}

// State returns, without waiting or reading, whether the socket has data or an
// end to read, and whether its peer has closed or it has failed.
func State(socket syscall.RawConn) (readable, hungUp bool) {
	state := [1]unix.PollFd{{Events: unix.POLLIN | unix.POLLRDHUP}}
	closed := socket.Control(func(fd uintptr) {
		state[0].Fd = int32(fd)
		for {
			if _, err := unix.Poll(state[:], 0); err != unix.EINTR {
				return
			}
		}
	})
	return closed != nil || state[0].Revents != 0, closed != nil || state[0].Revents&^unix.POLLIN != 0
}
