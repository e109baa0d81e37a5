//go:build linux

package kernel

import (
	"errors"
	"os"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
)

type ucma struct {
	file   *os.File
	raw    syscall.RawConn
	thread *thread // nil unless pinned
}

func (host) OpenCM(pinned bool) (CM, error) {
	c := new(ucma)
	if pinned {
		c.thread = startThread()
	}
	var fd int
	err := c.thread.run(func() (err error) {
		fd, err = unix.Open(nodeDir+"/rdma_cm", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
		return err
	})
	if err != nil {
		c.thread.stop()
		return nil, err
	}
	c.file = os.NewFile(uintptr(fd), "rdma_cm")
	if c.raw, err = c.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *ucma) Close() error {
	err := c.file.Close() // waits for commands under way
	c.thread.stop()
	return err
}

func (c *ucma) SetReadDeadline(t time.Time) error { return c.file.SetReadDeadline(t) }

// write frames and sends one command.
func (c *ucma) write(fd uintptr, op uint32, req, resp []byte) error {
	hdr := abi.UCMCmdHdr{Cmd: op, In: uint16(len(req)), Out: uint16(len(resp))}
	msg := append(abi.Bytes(&hdr), req...)
	var pin runtime.Pinner
	defer pin.Unpin()
	if len(resp) > 0 {
		// The reply's address leads every request but CREATE_ID, where it follows the uid.
		body := msg[len(msg)-len(req):]
		if op == abi.RDMA_USER_CM_CMD_CREATE_ID {
			body = body[8:]
		}
		native.PutUint64(body, address(&pin, resp))
	}
	return c.thread.run(func() error {
		_, err := unix.Write(int(fd), msg)
		return err
	})
}

// control calls f with the descriptor, which stays open meanwhile.
func (c *ucma) control(f func(fd uintptr) error) (err error) {
	if c.raw.Control(func(fd uintptr) { err = f(fd) }) != nil {
		return os.ErrClosed
	}
	return err
}

func (c *ucma) Command(op uint32, req, resp []byte) error {
	return c.control(func(fd uintptr) error { return c.write(fd, op, req, resp) })
}

func (c *ucma) SetOption(id, level, name uint32, value []byte) error {
	var pin runtime.Pinner
	defer pin.Unpin()
	req := abi.UCMSetOption{Optval: address(&pin, value), ID: id, Level: level, Optname: name, Optlen: uint32(len(value))}
	return c.Command(abi.RDMA_USER_CM_CMD_SET_OPTION, abi.Bytes(&req), nil)
}

func (c *ucma) Migrate(id uint32, from CM) (uint32, error) {
	old, ok := from.(*ucma)
	if !ok {
		return 0, unix.EINVAL
	}
	var resp abi.UCMMigrateResp
	err := old.control(func(fd uintptr) error {
		req := abi.UCMMigrateID{ID: id, FD: uint32(fd)}
		return c.Command(abi.RDMA_USER_CM_CMD_MIGRATE_ID, abi.Bytes(&req), abi.Bytes(&resp))
	})
	return resp.EventsReported, err
}

func (c *ucma) Poll(resp *abi.UCMEventResp) error {
	return c.Command(abi.RDMA_USER_CM_CMD_GET_EVENT, abi.Bytes(new(abi.UCMGetEvent)), abi.Bytes(resp))
}

// Event waits for the descriptor to be readable, although GET_EVENT is a write.
func (c *ucma) Event(resp *abi.UCMEventResp) (err error) {
	var req abi.UCMGetEvent
	waitErr := c.raw.Read(func(fd uintptr) bool {
		err = c.write(fd, abi.RDMA_USER_CM_CMD_GET_EVENT, abi.Bytes(&req), abi.Bytes(resp))
		return !errors.Is(err, unix.EAGAIN)
	})
	switch {
	case waitErr == nil:
		return err
	case errors.Is(waitErr, os.ErrDeadlineExceeded):
		return os.ErrDeadlineExceeded
	}
	return os.ErrClosed
}

// A thread runs functions on one operating system thread. A nil *thread runs
// them on the caller's.
type thread struct {
	mu    sync.Mutex // one function at a time
	work  chan func() error
	done  chan error
	ended bool
}

func startThread() *thread {
	t := &thread{work: make(chan func() error), done: make(chan error)}
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		for f := range t.work {
			t.done <- f()
		}
	}()
	return t
}

func (t *thread) run(f func() error) error {
	if t == nil {
		return f()
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.ended {
		return os.ErrClosed
	}
	t.work <- f
	return <-t.done
}

func (t *thread) stop() {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.ended {
		t.ended = true
		close(t.work)
	}
}
