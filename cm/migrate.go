//go:build linux

package cm

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// migration is held by whoever excludes two channels at once.
var migration sync.Mutex

// Migrate moves the id to another channel, whose goroutine serves it from then
// on. No event is lost or reordered. Requests that a listener has already
// received stay on the channel where they arrived.
func (id *ID) Migrate(to *Channel) error {
	return id.do("migrate", func() error {
		if to == nil {
			return invalid("a channel is needed")
		}
		if to == id.channel {
			return nil
		}
		// Bring both descriptors up to date with the process's credentials.
		for _, c := range []*Channel{id.channel, to} {
			if err := c.use(checkAccess); err != nil {
				return err
			}
		}
		for {
			file, err := id.moveTo(to)
			if !errors.Is(err, unix.EACCES) {
				return err
			}
			if err := to.reopen(file); err != nil {
				return err
			}
		}
	})
}

// moveTo returns the descriptor that it tried to move the id to.
func (id *ID) moveTo(to *Channel) (kernel.CM, error) {
	from := id.channel
	migration.Lock()
	defer migration.Unlock()
	defer from.exclude()()
	defer to.exclude()()

	if id.orphaned != nil {
		return nil, id.orphaned
	}
	if from.file == nil {
		return nil, ErrClosed
	}
	if err := to.register(id.uid, id); err != nil {
		return nil, err
	}
	if _, err := to.file.Migrate(id.handle, from.file); err != nil {
		to.unregister(id.uid)
		return to.file, err
	}
	from.unregister(id.uid)
	for uid := range id.groups {
		from.unregister(uid)
		_ = to.register(uid, id) // fails only if the channel is closing, and the id with it
	}
	id.channel = to
	to.drain(from.file)
	return to.file, nil
}

// drain routes the events that came with migrated ids. The kernel moves a
// listener's unread requests but leaves the id of each with the old descriptor
// (ucma_migrate_id), so those are fetched here. The caller holds io exclusively.
func (c *Channel) drain(from kernel.CM) {
	var raw abi.UCMEventResp
	for c.file.Poll(&raw) == nil {
		if EventType(raw.Event) == EventConnectRequest {
			_, _ = c.file.Migrate(raw.ID, from) // fails for a request that arrived on the new descriptor
		}
		c.route(c.file, &raw)
	}
}

// try calls f with the descriptor, and reports whether that has become stale:
// the kernel takes commands only under the credentials that opened it
// (ib_safe_file_access), and answers EACCES otherwise.
func (c *Channel) try(f func(kernel.CM) error) (file kernel.CM, stale bool, err error) {
	c.io.RLock()
	defer c.io.RUnlock()
	if c.file == nil {
		return nil, false, ErrClosed
	}
	if err := f(c.file); !errors.Is(err, unix.EACCES) {
		return c.file, false, err
	}
	// A privileged port gives EACCES too. Credentials belong to threads, so the
	// two causes can only be told apart on one thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if checkAccess(c.file) != nil {
		return c.file, true, nil
	}
	return c.file, false, f(c.file)
}

// checkAccess sends a command that does nothing, and returns EACCES or nil.
func checkAccess(file kernel.CM) error {
	if err := destroy(file, math.MaxUint32); errors.Is(err, unix.EACCES) {
		return err
	}
	return nil
}

// reopen replaces a stale descriptor and migrates every id to the new one. After
// syscall.Setuid no two threads share credentials, so that one is pinned to a thread.
func (c *Channel) reopen(stale kernel.CM) error {
	defer c.exclude()()
	if c.file != stale {
		return nil
	}
	file, err := c.kernel.OpenCM(true)
	if err == nil {
		if err = checkAccess(file); err != nil {
			err = errors.Join(err, file.Close())
		}
	}
	if err != nil {
		return fmt.Errorf("reopen after a change of credentials: %w", openError(err))
	}
	c.file = file
	var lost []*ID
	for _, id := range c.members() {
		if id.orphaned != nil {
			continue
		}
		if _, err := file.Migrate(id.handle, stale); err != nil {
			id.orphaned = commandError(err)
			lost = append(lost, id)
		}
	}
	c.drain(stale)
	for _, id := range lost {
		c.post(id, incoming{failure: id.orphaned})
	}
	_ = stale.Close() // nothing of value is left on it
	return nil
}
