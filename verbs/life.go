//go:build linux

package verbs

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// A life is the open or closed state of an object, and its place among those
// that it depends on. It keeps providers from seeing a closed object.
type life struct {
	kind    string
	parents []*life
	unused  func() // if set, called when the last dependant goes

	mu         sync.RWMutex // held shared while the object is used, exclusively to close it
	closed     bool
	dependants atomic.Int64 // raised only under mu
}

// use calls f while the object is open.
func (l *life) use(f func() error) error {
	l.mu.RLock()
	defer l.mu.RUnlock()
	if l.closed {
		return closedError(l.kind)
	}
	return f()
}

// hold keeps the object open until release.
func (l *life) hold() error {
	return l.use(func() error {
		l.dependants.Add(1)
		return nil
	})
}

func (l *life) release() {
	if l.dependants.Add(-1) == 0 && l.unused != nil {
		l.unused()
	}
}

// begin holds the parents and calls create. If that fails it lets them go again.
func (l *life) begin(kind string, create func() error, parents ...*life) (err error) {
	l.kind = kind
	defer func() {
		if err != nil {
			l.releaseParents()
		}
	}()
	for _, p := range parents {
		if err := p.hold(); err != nil {
			return err
		}
		l.parents = append(l.parents, p)
	}
	return create()
}

// end calls destroy if nothing depends on the object. If that fails the object stays open.
func (l *life) end(destroy func() error) (err error) {
	l.mu.Lock()
	switch n := l.dependants.Load(); {
	case l.closed:
		err = closedError(l.kind)
	case n > 0:
		err = fmt.Errorf("verbs: close %s: %w (first close what was made from it or uses it; references left: %d)", l.kind, ErrInUse, n)
	default:
		err = destroy()
		l.closed = err == nil
	}
	l.mu.Unlock()
	if err == nil {
		l.releaseParents()
	}
	return err
}

func (l *life) releaseParents() {
	for _, p := range l.parents {
		p.release()
	}
}
