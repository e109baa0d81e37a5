// Package shared keeps process-wide helpers alive only while they have users,
// so that a process with no connections holds no descriptor or goroutine of ours.
package shared

import (
	"io"
	"sync"
	"time"
)

// grace spares a run of short connections from reopening the helper each time.
const grace = 100 * time.Millisecond

// A Resource is opened for its first user and closed soon after its last.
type Resource[T io.Closer] struct {
	Open func() (T, error)

	mu     sync.Mutex
	value  T
	isOpen bool
	users  int
	timer  *time.Timer // pending check for idleness, or nil
}

// Acquire returns the resource. Each success needs one Release.
func (r *Resource[T]) Acquire() (T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.isOpen {
		v, err := r.Open()
		if err != nil {
			return v, err
		}
		r.value, r.isOpen = v, true
	}
	r.users++
	return r.value, nil
}

// Release ends one use.
func (r *Resource[T]) Release() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users--; r.users == 0 && r.timer == nil {
		r.timer = time.AfterFunc(grace, r.closeIfIdle)
	}
}

func (r *Resource[T]) closeIfIdle() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.timer = nil
	if r.users == 0 {
		_ = r.value.Close() // nobody is left to tell
		var zero T
		r.value, r.isOpen = zero, false
	}
}
