//go:build linux

package cm_test

import (
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// tap sits between package cm and a kernel, and does nothing until a hook is set.
type tap struct {
	kernel.Kernel
	// credentials counts their changes. Files opened before the last answer EACCES.
	credentials atomic.Int64

	mu      sync.Mutex
	command func(call) error
	event   func(*abi.UCMEventResp)
}

// call is a command on its way to the kernel, which it reaches only through pass.
type call struct {
	op        uint32
	req, resp []byte
	pass      func() error
}

func startTap(t *testing.T) *tap {
	tap := &tap{Kernel: kernel.Current()}
	t.Cleanup(kernel.Use(tap))
	return tap
}

func (t *tap) onCommand(f func(call) error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.command = f
}

// onEvent lets f alter each event of a kind.
func (t *tap) onEvent(kind cm.EventType, f func(*abi.UCMEventResp)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.event = func(e *abi.UCMEventResp) {
		if cm.EventType(e.Event) == kind {
			f(e)
		}
	}
}

func (t *tap) hooks() (func(call) error, func(*abi.UCMEventResp)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.command, t.event
}

func (t *tap) OpenCM(pinned bool) (kernel.CM, error) {
	file, err := t.Kernel.OpenCM(pinned)
	if err != nil {
		return nil, err
	}
	return &tappedFile{file, t, t.credentials.Load()}, nil
}

type tappedFile struct {
	kernel.CM
	tap         *tap
	credentials int64
}

func (f *tappedFile) run(c call) error {
	if f.credentials != f.tap.credentials.Load() {
		return unix.EACCES
	}
	if hook, _ := f.tap.hooks(); hook != nil {
		return hook(c)
	}
	return c.pass()
}

func (f *tappedFile) Command(op uint32, req, resp []byte) error {
	return f.run(call{op, req, resp, func() error { return f.CM.Command(op, req, resp) }})
}

func (f *tappedFile) SetOption(id, level, name uint32, value []byte) error {
	return f.run(call{abi.RDMA_USER_CM_CMD_SET_OPTION, value, nil, func() error { return f.CM.SetOption(id, level, name, value) }})
}

func (f *tappedFile) Migrate(id uint32, from kernel.CM) (reported uint32, err error) {
	err = f.run(call{op: abi.RDMA_USER_CM_CMD_MIGRATE_ID, pass: func() (err error) {
		reported, err = f.CM.Migrate(id, from.(*tappedFile).CM)
		return err
	}})
	return reported, err
}

func (f *tappedFile) Event(resp *abi.UCMEventResp) error {
	err := f.run(call{op: abi.RDMA_USER_CM_CMD_GET_EVENT, pass: func() error { return f.CM.Event(resp) }})
	if _, hook := f.tap.hooks(); err == nil && hook != nil {
		hook(resp)
	}
	return err
}
