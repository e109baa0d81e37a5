//go:build linux

// Command devices lists the host's RDMA devices, their ports and their addresses.
package main

import (
	"fmt"
	"log"

	"github.com/ringlane/ringlane/verbs"
)

func main() {
	log.SetFlags(0)
	devices, err := verbs.Devices()
	if err == nil && len(devices) == 0 {
		_, err = verbs.Open("") // its error says how to get one
	}
	if err != nil {
		log.Fatal(err)
	}
	for _, d := range devices {
		if err := describe(d); err != nil {
			log.Print(err)
		}
	}
}

func describe(d verbs.Device) error {
	dev, err := d.Open()
	if err != nil {
		return err
	}
	defer dev.Close()
	gids, err := dev.GIDs()
	if err != nil {
		return err
	}
	fmt.Printf("%s: GUID %v, provider %s\n", d.Name, d.GUID, dev.Provider())
	for i := range dev.Attr().Ports {
		number := uint8(i + 1)
		port, err := dev.QueryPort(number)
		if err != nil {
			return err
		}
		fmt.Printf("  port %d: %v, %v, MTU %v\n", number, port.State, port.LinkLayer, port.ActiveMTU)
		for _, e := range gids {
			if e.Port == number {
				fmt.Printf("    GID %d: %v (%v)\n", e.Index, e.GID.Addr(), e.Type)
			}
		}
	}
	return nil
}
