//go:build linux

// Package hangup tells when a socket's peer has gone, for any number of
// sockets, with one goroutine and no reading from them.
package hangup

import (
	"errors"
	"os"
	"sync"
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
	calls  map[uint64]func()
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
	w := &watcher{fd: fd, file: os.NewFile(uintptr(fd), "hangup"), done: make(chan struct{}), calls: map[uint64]func(){}}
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
			if call := w.take(uint64(uint32(e.Pad))<<32 | uint64(uint32(e.Fd))); call != nil {
				call()
			}
		}
		if n < len(events) {
			return false
		}
	}
}

func (w *watcher) take(id uint64) func() {
	w.mu.Lock()
	defer w.mu.Unlock()
	call := w.calls[id]
	delete(w.calls, id)
	return call
}

// A Watch is one socket being watched.
type Watch struct {
	watcher *watcher
	id      uint64
}

// Start arranges for one call of gone, which must not block, when the socket's
// peer closes or the socket fails. That call may race with Stop.
func Start(fd int, gone func()) (Watch, error) {
	w, err := sharedWatcher.Acquire()
	if err != nil {
		return Watch{}, err
	}
	w.mu.Lock()
	w.lastID++
	id := w.lastID
	w.calls[id] = gone
	w.mu.Unlock()

	watch := Watch{w, id}
	event := unix.EpollEvent{Events: unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: int32(id), Pad: int32(id >> 32)}
	if err := unix.EpollCtl(w.fd, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
		watch.Stop()
		return Watch{}, reason.Syscall("epoll_ctl", err)
	}
	return watch, nil
}

// Stop ends the watch; call it once. The kernel forgets the socket when that is closed.
func (w Watch) Stop() {
	if w.watcher != nil {
		w.watcher.take(w.id)
		sharedWatcher.Release()
	}
}
