//go:build linux

package rdma

import (
	"context"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/verbs"
)

// A tappedKernel shows each verbs command to a function, which may fail it.
type tappedKernel struct {
	kernel.Kernel
	tap func(op uint32, req []byte) error
}

type tappedVerbs struct {
	kernel.Verbs
	tap func(op uint32, req []byte) error
}

func tapCommands(t *testing.T, tap func(op uint32, req []byte) error) {
	t.Cleanup(kernel.Use(&tappedKernel{kernel.Current(), tap}))
}

func (k *tappedKernel) OpenVerbs(d kernel.Device) (kernel.Verbs, error) {
	v, err := k.Kernel.OpenVerbs(d)
	return tappedVerbs{v, k.tap}, err
}

func (v tappedVerbs) Command(op uint32, req, resp, driverReq, driverResp []byte) error {
	if err := v.tap(op, req); err != nil {
		return err
	}
	return v.Verbs.Command(op, req, resp, driverReq, driverResp)
}

func TestRelaxedOrdering(t *testing.T) {
	startModel(t)
	var relaxed atomic.Int64
	tapCommands(t, func(op uint32, req []byte) error {
		if op == abi.IB_USER_VERBS_CMD_REG_MR && verbs.Access(abi.Decode[abi.RegMR](req).AccessFlags)&verbs.RelaxedOrdering != 0 {
			relaxed.Add(1)
		}
		return nil
	})
	s := newServer(t, loopback)
	for strict, want := range map[bool]int64{false: 4, true: 0} {
		s.options.StrictOrdering = strict
		s.pair(t)
		if got := relaxed.Swap(0); got != want {
			t.Errorf("with StrictOrdering %v, %d of the four rings are relaxed", strict, got)
		}
	}
}

// Each command of a lane's life fails in turn. The model's own check shows that nothing is left.
func TestEachCommandMayFail(t *testing.T) {
	m := startModel(t, model.Card{NoWriteImm: true})
	var left atomic.Int64
	tapCommands(t, func(uint32, []byte) error {
		if left.Add(-1) == 0 {
			return unix.ENOMEM
		}
		return nil
	})
	s := newServer(t, loopback)
	live := func() (err error) {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		var listener *end
		lane, err := s.dial(ctx, func(q link.Request) {
			if lane, err := q.Accept(ctx, secret, MinRing, s.options); err == nil {
				listener = start(t, lane)
			}
		})
		if err == nil {
			dialer := start(t, lane)
			carries(t, dialer, listener, "made")
			dialer.free()
		}
		if listener != nil {
			listener.free()
		}
		check(t, ctx.Err())
		eventually(t, "both ends are gone", func() bool { return m.Counters().Live.PDs == 0 })
		return err
	}
	check(t, live())
	failures := 0
	for n := int64(1); ; n++ {
		left.Store(n)
		err := live()
		if err != nil {
			failures++
		}
		if left.Swap(0) > 0 {
			check(t, err)
			break
		}
		if err != nil { // a failed query of the port stands for a second
			eventually(t, "a lane can be made again", func() bool { return live() == nil })
		}
	}
	if failures < 16 {
		t.Errorf("only %d faults failed the dial", failures)
	}
}
