//go:build linux

package libibverbs

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/verbs/provider"
)

// An eventFile puts one of the library's event descriptors in the netpoller.
// The library still does the reading, since its drivers want to see each event.
type eventFile struct {
	*os.File // a duplicate; its Close waits for read to return
	raw      syscall.RawConn
}

func watch(fd int32) (*eventFile, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, err
	}
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	f := &eventFile{File: os.NewFile(uintptr(dup), "libibverbs events")}
	if f.raw, err = f.SyscallConn(); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// read calls get until it stops failing with EAGAIN.
func (f *eventFile) read(get func() error) (err error) {
	waitErr := f.raw.Read(func(uintptr) bool {
		err = get()
		return !errors.Is(err, syscall.EAGAIN)
	})
	if waitErr == nil {
		return err
	}
	if errors.Is(waitErr, os.ErrDeadlineExceeded) {
		return waitErr
	}
	return os.ErrClosed
}

// NextEvent acknowledges each event as soon as it has the object's token, so
// that the library's destroy functions never wait for the program.
func (c *context) NextEvent() (kind provider.EventKind, element uint64, err error) {
	var e ibvAsyncEvent
	err = c.async.read(func() error {
		if err := c.do(c.getAsyncEvent, c.ptr, ref(&e)); err != nil {
			return err
		}
		defer c.ackAsyncEvent.call(ref(&e))
		switch kind = provider.EventKind(e.eventType); kind {
		case provider.EventCQError:
			element = at[ibvCq](e.element).cqContext
		case provider.EventSRQError, provider.EventSRQLimit:
			element = at[ibvSrq](e.element).srqContext
		case provider.EventQPFatal, provider.EventQPRequestError, provider.EventQPAccessError, provider.EventEstablished,
			provider.EventSQDrained, provider.EventPathMigrated, provider.EventPathMigrateError, provider.EventLastWQE:
			element = at[ibvQp](e.element).qpContext
		default:
			element = uint64(uint8(e.element))
		}
		return nil
	})
	return kind, element, err
}

type channel struct {
	*eventFile
	object object
	cq     cptr
	token  provider.Token
}

func (c *context) CreateChannel() (provider.Channel, error) {
	o, err := c.newObject(c.createChannel, c.destroyChannel)
	if err != nil {
		return nil, err
	}
	f, err := watch(at[ibvCompChannel](o.ptr).fd)
	if err != nil {
		return nil, errors.Join(err, o.Close())
	}
	return &channel{eventFile: f, object: o}, nil
}

func (ch *channel) Next() (provider.Token, error) {
	o := &ch.object
	err := ch.read(func() error {
		err := o.do(o.getCQEvent, o.ptr, ref(&ch.cq), ref(&ch.token))
		if err == nil {
			o.ackCQEvents.call(ch.cq, 1)
		}
		return err
	})
	return ch.token, err
}

func (ch *channel) Close() error { return errors.Join(ch.eventFile.Close(), ch.object.Close()) }
