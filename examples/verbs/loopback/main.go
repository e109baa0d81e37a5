//go:build linux

// Command loopback does an RDMA READ with package verbs alone: one queue pair,
// connected to itself, reads one memory region into another.
//
//	loopback ADDRESS
//
// ADDRESS is one of the first device's GIDs, as the devices example lists them.
package main

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"time"

	"github.com/ringlane/ringlane/verbs"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: loopback ADDRESS")
	}
	addr, err := netip.ParseAddr(os.Args[1])
	if err == nil {
		err = run(addr)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func run(addr netip.Addr) error {
	dev, err := verbs.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	defer pd.Close()

	text := []byte("read by the device")
	source, err := pd.RegisterMR(text, verbs.RemoteRead)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := pd.AllocMR(len(text), verbs.LocalWrite)
	if err != nil {
		return err
	}
	defer target.Close()

	cq, err := dev.CreateCQ(verbs.CQConfig{Entries: 2, Waitable: true})
	if err != nil {
		return err
	}
	defer cq.Close()
	qp, err := pd.CreateQP(verbs.QPConfig{SendCQ: cq})
	if err != nil {
		return err
	}
	defer qp.Close()
	if err := connectToItself(dev, qp, addr); err != nil {
		return err
	}

	if _, err := qp.PostSend([]verbs.SendWR{{
		Op:         verbs.OpRead,
		Flags:      verbs.Signaled,
		SGL:        []verbs.SGE{target.SGE(0, len(text))},
		RemoteAddr: source.Addr(),
		RKey:       source.RKey(),
	}}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var done [1]verbs.WC
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		return err
	}
	if err := done[0].Err(); err != nil {
		return err
	}
	fmt.Printf("%s\n", target.Bytes())
	return nil
}

// connectToItself does by hand what the connection manager does between hosts.
func connectToItself(dev *verbs.Context, qp *verbs.QP, addr netip.Addr) error {
	gids, err := dev.GIDs()
	if err != nil {
		return err
	}
	for _, e := range gids {
		if e.GID.Addr() != addr.Unmap() || e.Type == verbs.GIDTypeRoCEv1 {
			continue
		}
		port, err := dev.QueryPort(e.Port)
		if err != nil {
			return err
		}
		return qp.Activate(verbs.QPAttr{
			Port:           e.Port,
			Path:           verbs.AHAttr{Port: e.Port, DLID: port.LID, Global: true, DGID: e.GID, SGIDIndex: uint8(e.Index), HopLimit: 1},
			PathMTU:        port.ActiveMTU,
			DestQPN:        qp.Num(),
			Access:         verbs.RemoteRead,
			InitiatorDepth: 1, ResponderResources: 1,
			Timeout: 18, RetryCount: 6,
		})
	}
	return fmt.Errorf("%v is not an address of %s; the devices example lists them", addr, dev.Device().Name)
}
