package message

import "sync"

// A heap keeps one direction's large buffer between messages, until the
// collector finds it idle. It is not shared, so a buffer never shows one
// connection's bytes to another.
type heap struct {
	spare sync.Pool // of *[]byte
	held  *[]byte
}

// take returns an empty buffer, which may have no capacity.
func (h *heap) take() []byte {
	if h.held, _ = h.spare.Get().(*[]byte); h.held == nil {
		h.held = new([]byte)
	}
	return (*h.held)[:0]
}

// grow replaces the buffer taken with a copy of b that has the given capacity.
func (h *heap) grow(b []byte, capacity int) []byte {
	*h.held = append(make([]byte, 0, capacity), b...)
	return *h.held
}

// release gives back the buffer taken, if there is one.
func (h *heap) release() {
	if h.held != nil {
		h.spare.Put(h.held)
		h.held = nil
	}
}
