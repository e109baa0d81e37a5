//go:build linux

package rdma

import (
	"sync"
	"time"

	"github.com/ringlane/ringlane/internal/kernel"
)

const (
	cacheLifetime = time.Second
	maxCached     = 4096
)

// A cache keeps answers about the host, errors included, for up to a second. It
// forgets them when a test replaces the kernel.
type cache[K comparable, V any] struct {
	mu      sync.Mutex
	kernel  kernel.Kernel
	expires time.Time
	answers map[K]answer[V]
}

type answer[V any] struct {
	value V
	err   error
}

// get returns the answer for a key. Callers that miss together ask only once.
func (c *cache[K, V]) get(key K, ask func() (V, error)) (V, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if k := kernel.Current(); k != c.kernel || time.Now().After(c.expires) || len(c.answers) >= maxCached {
		c.kernel, c.answers = k, map[K]answer[V]{}
	}
	a, ok := c.answers[key]
	if !ok {
		a.value, a.err = ask()
		if len(c.answers) == 0 {
			c.expires = time.Now().Add(cacheLifetime)
		}
		c.answers[key] = a
	}
	return a.value, a.err
}
