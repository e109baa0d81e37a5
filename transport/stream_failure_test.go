//go:build linux

package transport_test

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// An injector decides which calls fail: the Nth, and if it persists, all that follow.
type injector struct {
	left     atomic.Int64
	persists atomic.Bool
}

func (in *injector) arm(n int, persists bool) {
	in.persists.Store(persists)
	in.left.Store(int64(n))
}

// disarm reports whether a call was failed.
func (in *injector) disarm() bool { return in.left.Swap(1<<62) <= 0 }

func (in *injector) fails() bool {
	left := in.left.Add(-1)
	return left == 0 || left < 0 && in.persists.Load()
}

// refuses is fails for a verb. One that destroys fails only once: nothing can be
// released while the kernel keeps refusing, and Close would wait out its patience.
func (in *injector) refuses(destroys bool) bool {
	return (!destroys || !in.persists.Load()) && in.fails()
}

// failEachCall raises N until a run meets no fault. Runs are given to try, which returns their outcome.
// Unless mayFail is set, no fault may reach the program.
func failEachCall(t *testing.T, in *injector, link string, mayFail bool, try func() string) {
	t.Helper()
	for _, persists := range []bool{false, true} {
		outcomes := map[string]int{}
		for n := 1; ; n++ {
			in.arm(n, persists)
			outcome := try()
			if !in.disarm() {
				// What the last fault left behind, such as a failed look at the devices, passes within seconds.
				st.Eventually(t, "the link to work with no fault", func() bool { return outcome == link || try() == link })
				break
			}
			if outcomes[outcome]++; outcome != link && outcome != st.TCP && (outcome != "error" || !mayFail) {
				t.Fatalf("failing call %d (and those after it: %v): %s", n, persists, outcome)
			}
		}
		if t.Log(outcomes); !persists && outcomes[st.TCP] == 0 {
			t.Error("no fault led to a fallback")
		}
	}
}

// liveOneConnection listens, dials, accepts, talks and closes. It returns the link that did so,
// or "error" for a failure that was reported, or else what went wrong.
func liveOneConnection(l st.Link, address string) string {
	l.Options.HandshakeTimeout = 200 * time.Millisecond
	ln, err := l.ListenConfig().Listen(context.Background(), "tcp", address)
	if err != nil {
		return "error"
	}
	defer ln.Close()
	client, err := l.Dialer().Dial("tcp", ln.Addr().String())
	if err != nil {
		return "error"
	}
	defer client.Close()
	link := st.LinkOf(client)
	if link == st.TCP && st.Ours(client).Fallback() == nil && st.Ours(client).Stats().Moves == 0 {
		return "it fell back without a reason"
	}
	deadline := time.Now().Add(st.Patience)
	_ = errors.Join(ln.(*transport.Listener).SetDeadline(deadline), client.SetDeadline(deadline)) // both are open
	// A client that is reset must not leave Accept waiting for it.
	echoed := st.Go(func() error {
		defer ln.Close()
		defer client.Close()
		if _, err := client.Write(st.Bytes(1, 100)); err != nil {
			return err
		}
		_, err := st.ReadPattern(client, 1, 100)
		return err
	})
	server, err := ln.Accept()
	if err == nil {
		defer server.Close()
		_ = server.SetDeadline(deadline)
		_, err = io.CopyN(struct{ io.Writer }{server}, struct{ io.Reader }{server}, 100)
	}
	if err != nil {
		_ = client.Close()
	}
	switch err = errors.Join(err, <-echoed); {
	case err == nil:
		return link
	case errors.Is(err, syscall.ENOMEM), errors.Is(err, syscall.ECONNRESET):
		return "error"
	case server == nil && errors.Is(err, io.EOF): // package net closes a socket that its poller refuses
		return "error"
	}
	return err.Error()
}

// failingKernel fails RDMA calls.
type failingKernel struct {
	kernel.Kernel
	*injector
}

func unless[T any](in *injector, call func() (T, error)) (v T, err error) {
	if in.fails() {
		return v, syscall.ENOMEM
	}
	return call()
}

func (k failingKernel) Devices() ([]kernel.Device, error) {
	return unless(k.injector, k.Kernel.Devices)
}

func (k failingKernel) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	v, err := unless(k.injector, func() (kernel.Verbs, error) { return k.Kernel.OpenVerbs(d) })
	return failingVerbs{v, k.injector}, err
}

func (k failingKernel) OpenCM(pinned bool) (kernel.CM, error) {
	c, err := unless(k.injector, func() (kernel.CM, error) { return k.Kernel.OpenCM(pinned) })
	return failingCM{c, k.injector}, err
}

type failingVerbs struct {
	kernel.Verbs
	*injector
}

func (v failingVerbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	destroys := op == abi.IB_USER_VERBS_CMD_DEALLOC_PD || op == abi.IB_USER_VERBS_CMD_DEREG_MR ||
		op == abi.IB_USER_VERBS_CMD_DESTROY_CQ || op == abi.IB_USER_VERBS_CMD_DESTROY_QP
	if v.refuses(destroys) {
		return syscall.ENOMEM
	}
	return v.Verbs.Command(op, req, resp, driverReq, driverResp)
}

func (v failingVerbs) GIDs() ([]abi.GIDEntry, error) { return unless(v.injector, v.Verbs.GIDs) }

func (v failingVerbs) Map(offset int64, size, prot int) (kernel.Mapping, error) {
	return unless(v.injector, func() (kernel.Mapping, error) { return v.Verbs.Map(offset, size, prot) })
}

type failingCM struct {
	kernel.CM
	*injector
}

func (c failingCM) Command(op uint32, req, resp []byte) error {
	if c.refuses(op == abi.RDMA_USER_CM_CMD_DESTROY_ID) {
		return syscall.ENOMEM
	}
	return c.CM.Command(op, req, resp)
}

// The checks of startModel show that all the runs together left nothing behind.
func TestStreamFailEachVerb(t *testing.T) {
	startModel(t)
	in := new(injector)
	in.disarm()
	defer kernel.Use(failingKernel{kernel.Current(), in})()
	// The device's self-test remembers its verdict, so it gets its turn first.
	modelLink.Serve(t).Open(t, st.Echo)
	failEachCall(t, in, st.RDMA, false, func() string { return liveOneConnection(modelLink, freeAddress(modelLink.Host)) })
}
