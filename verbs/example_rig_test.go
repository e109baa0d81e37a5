//go:build linux

package verbs_test

import (
	"errors"
	"log"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/verbs"
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// simulateCard gives the process a software device until stop is called.
func simulateCard() (stop func()) {
	m := must(model.New())
	return func() { check(m.Close()) }
}

type end struct {
	pd *verbs.PD
	cq *verbs.CQ
	mr *verbs.MR
	qp *verbs.QP
}

func newEnd(dev *verbs.Context, cq verbs.CQConfig) *end {
	e := &end{pd: must(dev.AllocPD()), cq: must(dev.CreateCQ(cq))}
	e.mr = must(e.pd.AllocMR(4096, verbs.LocalWrite|verbs.RemoteWrite))
	e.qp = must(e.pd.CreateQP(verbs.QPConfig{SendCQ: e.cq, Cap: verbs.QPCap{MaxSendWR: 4, MaxInline: 32}}))
	return e
}

func (e *end) connect(peer *end) {
	gid := must(e.pd.Context().GIDs())[0]
	check(e.qp.Activate(verbs.QPAttr{
		Port: 1, Access: verbs.RemoteWrite, PathMTU: verbs.MTU1024, DestQPN: peer.qp.Num(), Timeout: 14, RetryCount: 6,
		Path: verbs.AHAttr{Port: 1, Global: true, DGID: gid.GID, SGIDIndex: uint8(gid.Index), HopLimit: 1},
	}))
}

func (e *end) close() { check(errors.Join(e.qp.Close(), e.mr.Close(), e.cq.Close(), e.pd.Close())) }

// connectedPair returns the two ends of a connection on a simulated card.
func connectedPair() (a, b *end, done func()) {
	stop := simulateCard()
	dev, cq := must(verbs.Open("")), verbs.CQConfig{Entries: 8, Waitable: true}
	a, b = newEnd(dev, cq), newEnd(dev, cq)
	a.connect(b)
	b.connect(a)
	return a, b, func() {
		a.close()
		b.close()
		check(dev.Close())
		stop()
	}
}
