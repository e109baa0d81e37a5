//go:build linux

package verbs_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/ringlane/ringlane/verbs"
)

// These stand for objects made earlier.
var (
	dev     *verbs.Context
	qp      *verbs.QP
	mr      *verbs.MR
	cq      *verbs.CQ
	channel *verbs.CompChannel

	peerAddr uint64
	peerKey  uint32
)

func ExampleOpen() {
	dev, err := verbs.Open("")
	if errors.Is(err, verbs.ErrNoDevice) {
		fmt.Println("carrying on without RDMA")
		return
	} else if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	fmt.Println(dev.Device().Name, "is driven by", dev.Provider())
}

// A payload and then a notice of it, with one doorbell and one completion.
func ExampleQP_PostSend() {
	n, err := qp.PostSend([]verbs.SendWR{
		{Op: verbs.OpWrite, SGL: []verbs.SGE{mr.SGE(0, 4096)}, RemoteAddr: peerAddr, RKey: peerKey},
		{Op: verbs.OpSend, Inline: []byte("ready"), Flags: verbs.Signaled, ID: 1},
	})
	if errors.Is(err, verbs.ErrQueueFull) {
		fmt.Println("poll, and then post again from request", n)
	}
}

func ExampleCQ_Wait() {
	var wcs [16]verbs.WC
	n, err := cq.Wait(context.Background(), wcs[:])
	if err != nil {
		log.Fatal(err)
	}
	for _, wc := range wcs[:n] {
		fmt.Println("request", wc.ID, "ended with", wc.Err())
	}
}

// One goroutine serves any number of queues, each armed once at the start.
func ExampleCompChannel_Wait() {
	var wcs [16]verbs.WC
	for {
		cq, err := channel.Wait(context.Background())
		if err != nil {
			return
		}
		err = cq.Arm() // before polling, or a completion could slip in between
		for n := 1; n > 0 && err == nil; {
			n, err = cq.Poll(wcs[:])
			fmt.Println(cq.UserData(), wcs[:n])
		}
	}
}

func ExampleContext_Subscribe() {
	events := dev.Subscribe()
	defer events.Close()
	for {
		e, err := events.Next(context.Background())
		if err != nil || e.Kind == verbs.EventDeviceFatal {
			return
		}
		log.Println(e.Kind, e.UserData)
	}
}

func ExampleStatus() {
	wc := verbs.WC{Status: verbs.RNRRetryExceeded}
	fmt.Println(wc.Err())
	fmt.Println(errors.Is(wc.Err(), verbs.RNRRetryExceeded))
	// Output:
	// receiver-not-ready retries exceeded (the peer has no receive posted)
	// true
}
